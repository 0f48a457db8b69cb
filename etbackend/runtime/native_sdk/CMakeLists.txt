# The C++ side of etbackend, for add_subdirectory(). ExecuTorch is one of:
#
#   a wheel                  put the executorch package's share/cmake on CMAKE_PREFIX_PATH
#   an installed build       put its prefix there
#   a source tree            add_subdirectory() it first
#
#   etbackend::sdk                        etbackend/backend.h and device.h, and ExecuTorch's runtime
#   etbackend::loader                     etbackend/plan.h, for blobs of etbackend.serialization
#   etbackend_add_schema(target x.fbs)    lets the target include "x_generated.h"
#   etbackend_add_runner(name backend)    a program that runs a .pte, from runner/main.cpp
#
# The loader and a schema need FlatBuffers.

cmake_minimum_required(VERSION 3.28)
project(etbackend_sdk CXX)

if(NOT TARGET executorch::runtime AND NOT TARGET executorch_core)
  find_package(executorch REQUIRED GLOBAL)
endif()

add_library(etbackend_sdk INTERFACE)
add_library(etbackend::sdk ALIAS etbackend_sdk)
target_include_directories(etbackend_sdk INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_features(etbackend_sdk INTERFACE cxx_std_17)

# A shared runtime comes first, since the static one beside it would be a second registry.
foreach(runtime executorch::runtime executorch_shared executorch-shared executorch_core)
  if(TARGET ${runtime})
    target_link_libraries(etbackend_sdk INTERFACE ${runtime})
    break()
  endif()
endforeach()
# It defines ET_USE_THREADPOOL, as the wheel's runtime does. Without it there is one thread.
if(TARGET extension_threadpool)
  target_link_libraries(etbackend_sdk INTERFACE extension_threadpool)
endif()

# Generated code needs the headers of its own flatc, so the one in ExecuTorch's wheel will not do.
# Both are this machine's, whatever the target is.
find_path(FLATBUFFERS_INCLUDE flatbuffers/flatbuffers.h NO_CMAKE_FIND_ROOT_PATH
          PATHS /usr/local/include /usr/include /opt/homebrew/include)
find_program(FLATBUFFERS_FLATC flatc PATHS "${FLATBUFFERS_INCLUDE}/../bin" NO_DEFAULT_PATH
             NO_CMAKE_FIND_ROOT_PATH)
set(ETBACKEND_NO_FLATBUFFERS
    "FlatBuffers is missing. Install flatc and its headers: apt install flatbuffers-compiler \
libflatbuffers-dev, or brew install flatbuffers." CACHE INTERNAL "")

function(etbackend_add_schema target schema)
  if(NOT FLATBUFFERS_INCLUDE OR NOT FLATBUFFERS_FLATC)
    message(FATAL_ERROR "${ETBACKEND_NO_FLATBUFFERS}")
  endif()
  cmake_path(ABSOLUTE_PATH schema)
  cmake_path(GET schema STEM name)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/generated")
  add_custom_command(
    OUTPUT "${folder}/${name}_generated.h"
    COMMAND "${FLATBUFFERS_FLATC}" --cpp --scoped-enums -o "${folder}" "${schema}"
    DEPENDS "${schema}"
    VERBATIM)
  target_sources(${target} PRIVATE "${folder}/${name}_generated.h")
  target_include_directories(${target} PRIVATE "${folder}")
  if(CMAKE_CROSSCOMPILING)  # The system's other headers do not suit the target.
    file(COPY "${FLATBUFFERS_INCLUDE}/flatbuffers/" DESTINATION "${folder}/flatbuffers")
  else()
    target_include_directories(${target} PRIVATE "${FLATBUFFERS_INCLUDE}")
  endif()
  # A source build links in its own version of FlatBuffers, whose inline functions have the same
  # names and may differ. The linker would keep one of each for both.
  if(NOT TARGET executorch::runtime)
    target_compile_definitions(${target} PRIVATE flatbuffers=etbackend_flatbuffers)
  endif()
endfunction()

# The kernels run what stayed on the host, and any operators that the backend passes on.
function(etbackend_add_runner name backend)
  add_executable(${name} "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/runner/main.cpp")
  target_link_libraries(${name} PRIVATE ${backend})
  if(TARGET executorch::runtime)  # A wheel.
    target_link_libraries(${name} PRIVATE executorch::kernels_optimized
                                          executorch::kernels_quantized)
  elseif(TARGET extension_module AND TARGET extension_tensor)
    # executorch_kernels has those that the source build was configured with, or has selected.
    target_link_libraries(${name} PRIVATE executorch executorch_kernels extension_module
                                          extension_tensor)
  else()
    message(FATAL_ERROR "${name} needs ExecuTorch's Module. Configure ExecuTorch with "
                        "EXECUTORCH_BUILD_EXTENSION_<name>=ON for each of MODULE, TENSOR, "
                        "DATA_LOADER, FLAT_TENSOR and NAMED_DATA_MAP.")
  endif()
endfunction()

file(GLOB sources CONFIGURE_DEPENDS etbackend/*.cpp)
add_library(etbackend_loader STATIC EXCLUDE_FROM_ALL ${sources})
add_library(etbackend::loader ALIAS etbackend_loader)
set_target_properties(etbackend_loader PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(etbackend_loader PUBLIC etbackend::sdk)
target_compile_options(etbackend_loader PRIVATE -fexceptions)  # A toolchain may turn them off.

if(FLATBUFFERS_INCLUDE AND FLATBUFFERS_FLATC)
  # The first folder is where a wheel has it, and the second where a checkout does.
  find_file(ETBACKEND_SCHEMA graph.fbs REQUIRED NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
            PATHS "${CMAKE_CURRENT_SOURCE_DIR}/../../schemas"
                  "${CMAKE_CURRENT_SOURCE_DIR}/../../../schemas")
  etbackend_add_schema(etbackend_loader "${ETBACKEND_SCHEMA}")
else()
  # Only a project that links the loader gets here.
  add_custom_target(etbackend_flatbuffers
                    COMMAND "${CMAKE_COMMAND}" -E echo "${ETBACKEND_NO_FLATBUFFERS}"
                    COMMAND "${CMAKE_COMMAND}" -E false VERBATIM)
  add_dependencies(etbackend_loader etbackend_flatbuffers)
endif()
