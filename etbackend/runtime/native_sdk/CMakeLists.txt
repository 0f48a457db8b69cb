# The C++ side of etbackend, for add_subdirectory(). Put the executorch package's share/cmake
# folder on CMAKE_PREFIX_PATH.
#
#   etbackend::sdk                        etbackend/backend.h, and ExecuTorch's runtime
#   etbackend::loader                     etbackend/plan.h, for blobs of etbackend.serialization
#   etbackend_add_schema(target x.fbs)    lets the target include "x_generated.h"

cmake_minimum_required(VERSION 3.28)
project(etbackend_sdk CXX)

find_package(executorch REQUIRED GLOBAL)

# Generated code needs the headers of its own flatc, so the one in ExecuTorch's wheel will not do.
find_path(FLATBUFFERS_INCLUDE flatbuffers/flatbuffers.h NO_CMAKE_FIND_ROOT_PATH)
find_program(FLATBUFFERS_FLATC flatc PATHS "${FLATBUFFERS_INCLUDE}/../bin" NO_DEFAULT_PATH)
if(NOT FLATBUFFERS_INCLUDE OR NOT FLATBUFFERS_FLATC)
  message(FATAL_ERROR "FlatBuffers is missing. Install flatc and its headers: `apt install "
                      "flatbuffers-compiler libflatbuffers-dev` or `brew install flatbuffers`.")
endif()

function(etbackend_add_schema target schema)
  cmake_path(ABSOLUTE_PATH schema)
  cmake_path(GET schema STEM name)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/generated")
  add_custom_command(
    OUTPUT "${folder}/${name}_generated.h"
    COMMAND "${FLATBUFFERS_FLATC}" --cpp --scoped-enums -o "${folder}" "${schema}"
    DEPENDS "${schema}"
    VERBATIM)
  target_sources(${target} PRIVATE "${folder}/${name}_generated.h")
  target_include_directories(${target} PRIVATE "${folder}" "${FLATBUFFERS_INCLUDE}")
endfunction()

add_library(etbackend_sdk INTERFACE)
add_library(etbackend::sdk ALIAS etbackend_sdk)
target_include_directories(etbackend_sdk INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_features(etbackend_sdk INTERFACE cxx_std_17)
target_link_libraries(etbackend_sdk INTERFACE executorch::runtime)

file(GLOB sources CONFIGURE_DEPENDS etbackend/*.cpp)
add_library(etbackend_loader STATIC EXCLUDE_FROM_ALL ${sources})
add_library(etbackend::loader ALIAS etbackend_loader)
set_target_properties(etbackend_loader PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(etbackend_loader PUBLIC etbackend::sdk)

# The first folder is where a wheel has it, and the second where a checkout does.
find_file(ETBACKEND_SCHEMA graph.fbs REQUIRED NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
          PATHS "${CMAKE_CURRENT_SOURCE_DIR}/../../schemas"
                "${CMAKE_CURRENT_SOURCE_DIR}/../../../schemas")
etbackend_add_schema(etbackend_loader "${ETBACKEND_SCHEMA}")
