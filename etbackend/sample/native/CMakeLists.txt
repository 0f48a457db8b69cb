# The sample's C++ runtime. A program that links etbackend::sample has SampleBackend registered.

cmake_minimum_required(VERSION 3.28)
project(etbackend_sample CXX)

if(NOT TARGET etbackend::loader)
  add_subdirectory(../../runtime/native_sdk sdk)
endif()

# An object library, since a linker would drop the registration from an archive.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(etbackend_sample OBJECT ${sources})
add_library(etbackend::sample ALIAS etbackend_sample)
set_target_properties(etbackend_sample PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(etbackend_sample PUBLIC etbackend::loader)
target_compile_options(etbackend_sample PRIVATE -fexceptions)  # A toolchain may turn them off.
