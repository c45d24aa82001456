# The CUDA kernels, compiled as C++ against include/ and compared with the CPU kernels.
# They always run under AddressSanitizer, so a sanitized build would only repeat them.
if(SPARSELOOM_SANITIZE OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  return()
endif()
if(NOT TARGET GTest::gtest_main)
  find_package(GTest REQUIRED)
endif()

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/*.cu")
list(FILTER kernels EXCLUDE REGEX "/cub\\.cu$")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -O1)
file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
list(APPEND tests "${PROJECT_SOURCE_DIR}/csrc/core/cuda/runtime.cpp")
set_source_files_properties(${tests} PROPERTIES COMPILE_OPTIONS -O0)

# The scheduler is the inner loop, and is left out of the sanitizers.
add_library(emulation_scheduler OBJECT scheduler.cpp)
target_include_directories(emulation_scheduler PUBLIC include)

# What the CPU kernels need of the library.
add_library(emulation_host OBJECT
  "${PROJECT_SOURCE_DIR}/csrc/core/allocator.cpp" "${PROJECT_SOURCE_DIR}/csrc/core/parallel.cpp")
target_link_libraries(emulation_host PRIVATE sparseloom_private_headers torch::cpu)

add_executable(sparseloom_emulation_tests
  arrays.cpp context.cpp cub.cpp patterns.cpp ${tests} ${kernels} $<TARGET_OBJECTS:sparseloom_cpu_DEFAULT>)
target_link_libraries(sparseloom_emulation_tests PRIVATE
  emulation_scheduler emulation_host sparseloom_private_headers torch::cpu GTest::gtest_main)
set(sanitizers -fsanitize=address,alignment,shift,integer-divide-by-zero -fno-sanitize-recover=all)
target_compile_options(sparseloom_emulation_tests PRIVATE
  ${sanitizers} -g1 -fno-strict-aliasing -Wno-unknown-pragmas)
target_link_options(sparseloom_emulation_tests PRIVATE ${sanitizers})
add_test(NAME sparseloom_emulation_tests COMMAND sparseloom_emulation_tests)
