add_library(sparseloom_headers INTERFACE)
target_include_directories(sparseloom_headers INTERFACE
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>")
target_compile_features(sparseloom_headers INTERFACE cxx_std_20)
# The others are included as "csrc/...".
add_library(sparseloom_private_headers INTERFACE)
target_include_directories(sparseloom_private_headers INTERFACE "${PROJECT_SOURCE_DIR}")
target_link_libraries(sparseloom_private_headers INTERFACE sparseloom_headers)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
set(cpu_kernels ${sources})
list(FILTER cpu_kernels INCLUDE REGEX "/cpu/[^/]+$")
list(FILTER sources EXCLUDE REGEX "/(cpu|cuda)/[^/]+$")

add_library(sparseloom_ops OBJECT ${sources})
target_link_libraries(sparseloom_ops PRIVATE sparseloom_private_headers torch::cpu nlohmann_json::nlohmann_json)
use_torch_pch(sparseloom_ops)
compile_by_folder(sparseloom_ops 7)

# All of the library's objects, which its tests link too, to reach what is hidden. The portable ones
# are those that need no CUDA.
add_library(sparseloom_portable_objects INTERFACE)
target_sources(sparseloom_portable_objects INTERFACE $<TARGET_OBJECTS:sparseloom_ops>)
target_link_libraries(sparseloom_portable_objects INTERFACE Threads::Threads)
add_library(sparseloom_objects INTERFACE)
target_link_libraries(sparseloom_objects INTERFACE sparseloom_portable_objects)

add_library(sparseloom SHARED)
add_library(sparseloom::sparseloom ALIAS sparseloom)
target_link_libraries(sparseloom PUBLIC sparseloom_headers torch::cpu PRIVATE sparseloom_objects)
target_link_options(sparseloom PRIVATE LINKER:--no-undefined)

# The linker keeps the first copy of a shared template, so the order is from oldest to newest.
set(instruction_sets DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets AVX2 AVX512)
endif()
set(AVX2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt -mtune=haswell)
# GCC 12 mistakes the undefined vectors in its own AVX-512 intrinsics for uninitialised ones.
set(AVX512_flags ${AVX2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")

set(optimization -O3)
if(SPARSELOOM_SANITIZE)
  set(optimization -O1)
endif()

foreach(isa IN LISTS instruction_sets)
  set(target sparseloom_cpu_${isa})
  add_library(${target} OBJECT ${cpu_kernels})
  target_link_libraries(${target} PRIVATE sparseloom_private_headers torch::headers)
  target_compile_definitions(${target} PRIVATE CPU_CAPABILITY=${isa} CPU_CAPABILITY_${isa})
  target_compile_options(${target} PRIVATE ${${isa}_flags} -fno-math-errno -fno-trapping-math -fwrapv
                         -Wno-psabi -Wno-unknown-pragmas
                         ${optimization})
  target_precompile_headers(${target} PRIVATE <ATen/cpu/vec/functional.h> <ATen/cpu/vec/vec.h>)
  # Instrumenting the kernels takes minutes for each set, so on x86 only AVX2 gets the sanitizers.
  if(SPARSELOOM_SANITIZE AND AVX2 IN_LIST instruction_sets AND NOT isa STREQUAL AVX2)
    target_compile_options(${target} PRIVATE -fno-sanitize=all)
  endif()
  target_sources(sparseloom_portable_objects INTERFACE $<TARGET_OBJECTS:${target}>)
endforeach()

if(SPARSELOOM_CUDA)
  add_cuda_kernels(sparseloom_objects sparseloom_ops)
endif()
