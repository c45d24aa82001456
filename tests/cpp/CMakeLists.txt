find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest
    GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(googletest)
endif()

file(GLOB sources CONFIGURE_DEPENDS sparse/*.cpp embedding/*.cpp)
add_library(sparseloom_test_objects OBJECT ${sources})
target_link_libraries(sparseloom_test_objects
  PUBLIC sparseloom_private_headers torch::cpu GTest::gtest_main)
use_torch_pch(sparseloom_test_objects)

add_executable(sparseloom_tests)
target_link_libraries(sparseloom_tests PRIVATE sparseloom_test_objects sparseloom_objects)
if(SPARSELOOM_SANITIZE STREQUAL thread)
  # ThreadSanitizer cannot see how OpenMP and LibTorch synchronise, so it judges our own threads.
  add_test(NAME sparseloom_races COMMAND sparseloom_tests --gtest_filter=Stress.*)
  set_tests_properties(sparseloom_races PROPERTIES
    ENVIRONMENT "OMP_NUM_THREADS=1;TSAN_OPTIONS=ignore_noninstrumented_modules=1")
else()
  add_test(NAME sparseloom_tests COMMAND sparseloom_tests)
endif()

if(NOT SPARSELOOM_SANITIZE)
  # What a release promised must link from the exported symbols alone.
  file(GLOB sources CONFIGURE_DEPENDS ../releases/*/interface.cpp)
  add_library(released_interfaces MODULE ${sources})
  target_link_libraries(released_interfaces PRIVATE sparseloom::sparseloom)
  target_link_options(released_interfaces PRIVATE LINKER:--no-undefined)
  set_target_properties(released_interfaces PROPERTIES LIBRARY_OUTPUT_DIRECTORY .)
  use_torch_pch(released_interfaces)

  set(prefix "${PROJECT_BINARY_DIR}/installed")
  add_test(NAME install COMMAND ${CMAKE_COMMAND} --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}")
  add_test(NAME outside_project COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test "${PROJECT_SOURCE_DIR}/examples/cpp" "${PROJECT_BINARY_DIR}/outside_project"
    --build-generator ${CMAKE_GENERATOR} --build-noclean
    --build-options "-DCMAKE_PREFIX_PATH=${prefix}" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
    --test-command recommender)
  set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(outside_project PROPERTIES FIXTURES_REQUIRED installed)
endif()

if(SPARSELOOM_TRAINER)
  add_executable(sparseloom_data_tests training/fuzz_test.cpp training/stream_test.cpp)
  target_link_libraries(sparseloom_data_tests PRIVATE sparseloom_data GTest::gtest_main)
  target_compile_options(sparseloom_data_tests PRIVATE -O0)
  add_test(NAME sparseloom_data_tests COMMAND sparseloom_data_tests)
endif()
