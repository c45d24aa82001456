# CUDA is built when nvcc and a CUDA build of torch are found, and is never required.

set(CUDART_FOLDERS "")
set(SPARSELOOM_CUDART "")
set(CUDA_MAJOR "")
set(cuda_possible OFF)
if(EXISTS "${TORCH_DIR}/lib/libtorch_cuda.so")
  find_program(SPARSELOOM_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(CMAKE_CUDA_COMPILER OR SPARSELOOM_NVCC)
    set(cuda_possible ON)
  endif()
endif()
option(SPARSELOOM_CUDA "Build the CUDA kernels" ${cuda_possible})
if(NOT SPARSELOOM_CUDA)
  message(STATUS "sparseloom: building without CUDA")
  return()
endif()
if(NOT cuda_possible)
  message(FATAL_ERROR "SPARSELOOM_CUDA needs nvcc (on PATH or in CUDA_HOME) and a CUDA build of torch.")
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "${SPARSELOOM_NVCC}")
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  include(cmake/CudaArchitectures.cmake)
endif()
enable_language(CUDA)

file(STRINGS "${TORCH_DIR}/version.py" version_line REGEX "^cuda")
string(REGEX MATCH "([0-9]+)\\.[0-9]+" torch_cuda "${version_line}")
set(CUDA_MAJOR ${CMAKE_MATCH_1})
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.1 OR NOT CMAKE_CUDA_COMPILER_VERSION MATCHES "^${CUDA_MAJOR}\\.")
  message(FATAL_ERROR "torch uses CUDA ${torch_cuda}, so sparseloom needs nvcc ${CUDA_MAJOR} (and at least 12.1), "
                      "but found ${CMAKE_CUDA_COMPILER_VERSION}. Point CUDA_HOME at such a toolkit, or "
                      "configure with -DSPARSELOOM_CUDA=OFF to build for the CPU alone.")
endif()
set(CMAKE_CUDA_STANDARD 20)
# CMake knows these flags only from 3.25.2 on.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
message(STATUS "sparseloom: building CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}")

# Torch's own runtime, which works with the driver if torch does. Its wheel keeps that in one of these.
set(CUDART_FOLDERS nvidia/cu${CUDA_MAJOR}/lib nvidia/cuda_runtime/lib)
list(TRANSFORM CUDART_FOLDERS PREPEND "${TORCH_DIR}/../" OUTPUT_VARIABLE folders)
find_file(cudart libcudart.so.${CUDA_MAJOR} REQUIRED NO_CACHE NO_DEFAULT_PATH
  PATHS ${folders} "${TORCH_DIR}/lib" ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})
cmake_path(NORMAL_PATH cudart OUTPUT_VARIABLE SPARSELOOM_CUDART)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

# Adds the files in the cuda folders to the interface `library`, whose ops are compiled in the target `ops`.
function(add_cuda_kernels library ops)
  file(GLOB_RECURSE kernels CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/*.cu")
  add_library(sparseloom_cuda_kernels OBJECT ${kernels})
  target_link_libraries(sparseloom_cuda_kernels PRIVATE sparseloom_private_headers)
  target_compile_options(sparseloom_cuda_kernels PRIVATE
    --expt-relaxed-constexpr -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
  if(SPARSELOOM_WERROR)
    target_compile_options(sparseloom_cuda_kernels PRIVATE
      -Werror=all-warnings -Xcompiler=-Werror -Xptxas=--warn-on-spills)
  endif()

  file(GLOB host_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/*/cuda/*.cpp")
  add_library(sparseloom_cuda_host OBJECT ${host_sources})
  target_link_libraries(sparseloom_cuda_host PRIVATE sparseloom_private_headers torch::headers)
  target_include_directories(sparseloom_cuda_host SYSTEM PRIVATE
    ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

  target_compile_definitions(${ops} PRIVATE SPARSELOOM_CUDA)
  target_sources(${library} INTERFACE
    $<TARGET_OBJECTS:sparseloom_cuda_kernels> $<TARGET_OBJECTS:sparseloom_cuda_host>)
  # CUB's markers for profilers call dlopen.
  target_link_libraries(${library} INTERFACE ${CMAKE_DL_LIBS})
  # No symbol of libtorch_cuda is named, but loading it is what gives a program torch's CUDA ops.
  target_link_libraries(${library} INTERFACE
    "${SPARSELOOM_CUDART}" "${TORCH_DIR}/lib/libc10_cuda.so"
    -Wl,--push-state,--no-as-needed "${TORCH_DIR}/lib/libtorch_cuda.so" -Wl,--pop-state)
endfunction()
