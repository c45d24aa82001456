cmake_minimum_required(VERSION 3.24)
project(sparseloom VERSION 0.1.0 LANGUAGES CXX)

option(SPARSELOOM_TRAINER "Build the training library and the executable" ON)
option(SPARSELOOM_TESTS "Build the C++ tests" OFF)
option(SPARSELOOM_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(SPARSELOOM_WERROR "Treat warnings as errors" OFF)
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
if(SPARSELOOM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/emulation)
endif()
