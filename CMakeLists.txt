cmake_minimum_required(VERSION 3.25)
project(blockgemm VERSION 0.1.0 LANGUAGES C CXX)

include(cmake/toolchain.cmake)
include(cmake/cuda.cmake)
include(cmake/dependencies.cmake)
include(cmake/version.cmake)
include(cmake/testing.cmake)

foreach(directory
    kernels proto server client/cpp client/checkpoint client/cli client/python
    tests/support tests/kernels tests/server tests/client tests/bench tests/package)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${directory}/CMakeLists.txt)
    add_subdirectory(${directory})
  endif()
endforeach()

include(cmake/bundle.cmake)
include(cmake/install.cmake)
