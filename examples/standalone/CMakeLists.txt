cmake_minimum_required(VERSION 3.28)
project(run_pte CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(ETBACKEND "${CMAKE_CURRENT_SOURCE_DIR}/../../etbackend" CACHE PATH "The etbackend package")
add_subdirectory("${ETBACKEND}/sample/native" sample)

add_executable(run_pte main.cpp)
# The kernels run what stayed on the host, and the operators that the sample passes on.
target_link_libraries(run_pte PRIVATE etbackend::sample executorch::kernels_optimized
                                      executorch::kernels_quantized)
