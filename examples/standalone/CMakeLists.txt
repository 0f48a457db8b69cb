cmake_minimum_required(VERSION 3.28)
project(run_pte CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(ETBACKEND "${CMAKE_CURRENT_SOURCE_DIR}/../../etbackend" CACHE PATH "The etbackend package")
add_subdirectory("${ETBACKEND}/sample/native" sample)

add_executable(run_pte main.cpp)
target_link_libraries(run_pte PRIVATE etbackend::sample)

# The kernels run what stayed on the host, and the operators that the sample passes on.
if(TARGET executorch::runtime)  # A wheel.
  target_link_libraries(run_pte PRIVATE executorch::kernels_optimized executorch::kernels_quantized)
elseif(TARGET extension_module AND TARGET extension_tensor)
  # executorch_kernels has those that the source build was configured with, or has selected.
  target_link_libraries(run_pte PRIVATE executorch executorch_kernels extension_module
                                        extension_tensor)
else()
  message(FATAL_ERROR "run_pte needs ExecuTorch's Module. Configure ExecuTorch with "
                      "EXECUTORCH_BUILD_EXTENSION_<name>=ON for each of MODULE, TENSOR, "
                      "DATA_LOADER, FLAT_TENSOR and NAMED_DATA_MAP.")
endif()
