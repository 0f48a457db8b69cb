cmake_minimum_required(VERSION 3.28)
project(run_pte CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(ETBACKEND "${CMAKE_CURRENT_SOURCE_DIR}/../../etbackend" CACHE PATH "The etbackend package")
add_subdirectory("${ETBACKEND}/sample/native" sample)

# main.cpp here is a link to the SDK's runner, which this builds.
etbackend_add_runner(run_pte etbackend::sample)
