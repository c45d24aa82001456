find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest
    GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
endif()

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_library(sparseloom_test_objects OBJECT ${sources})
target_link_libraries(sparseloom_test_objects PUBLIC sparseloom::sparseloom GTest::gtest_main)
use_torch_pch(sparseloom_test_objects)

add_executable(sparseloom_tests)
target_link_libraries(sparseloom_tests PRIVATE sparseloom_test_objects)
add_test(NAME sparseloom_tests COMMAND sparseloom_tests)

if(SPARSELOOM_TRAINER)
  add_executable(sparseloom_data_tests data/fuzz_test.cpp data/stream_test.cpp)
  target_link_libraries(sparseloom_data_tests PRIVATE sparseloom_data GTest::gtest_main)
  target_compile_options(sparseloom_data_tests PRIVATE -O0)
  add_test(NAME sparseloom_data_tests COMMAND sparseloom_data_tests)
endif()
