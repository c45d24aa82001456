cmake_minimum_required(VERSION 3.24)
project(sparseloom VERSION 0.2.0 LANGUAGES CXX)

option(SPARSELOOM_TRAINER "Build the training library and the executable" ON)
option(SPARSELOOM_TESTS "Build the C++ tests" OFF)
option(SPARSELOOM_WERROR "Treat warnings as errors" OFF)
option(SPARSELOOM_WHEEL "Look for torch and pyarrow only beside the installed package" OFF)
set(SPARSELOOM_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")
set(SPARSELOOM_PACKAGE_DIR "${PROJECT_SOURCE_DIR}/torch_ext/sparseloom"
    CACHE PATH "The Python package that receives lib/ and bin/")

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${SPARSELOOM_PACKAGE_DIR}/lib")

add_subdirectory(csrc)
if(SPARSELOOM_TRAINER)
  add_subdirectory(training)
endif()
include(cmake/Install.cmake)
if(SPARSELOOM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/emulation)
  add_subdirectory(tests/stand_in)
endif()
