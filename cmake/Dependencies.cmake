# LibTorch comes from the torch wheel of the chosen Python.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# Sets `out` to the folder of an installed Python package, or to nothing, without importing it.
function(find_python_package name out)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${out} "${folder}" PARENT_SCOPE)
endfunction()

find_python_package(pyarrow ARROW_DIR)
find_python_package(torch TORCH_DIR)
if(NOT TORCH_DIR)
  message(FATAL_ERROR "torch is not installed for ${Python_EXECUTABLE}; run `make build`.")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${TORCH_DIR}/version.py")
include(cmake/Torch.cmake)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "sparseloom needs torch 2.11 or later, but found ${TORCH_VERSION}.")
endif()

# Before glibc 2.34, as where wheels are built, threads are in a library of their own.
find_package(Threads REQUIRED)

find_package(nlohmann_json 3.11 QUIET)
if(NOT nlohmann_json_FOUND)
  find_python_package(nlohmann_json json_package)
  if(json_package)
    add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
    target_include_directories(nlohmann_json::nlohmann_json INTERFACE "${json_package}/include")
  else()
    include(FetchContent)
    FetchContent_Declare(nlohmann_json
      URL https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
      URL_HASH SHA256=d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d)
    FetchContent_MakeAvailable(nlohmann_json)
  endif()
endif()

# One precompiled header serves every file that includes autograd.
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/torch_pch.cpp" CONTENT "")
add_library(torch_pch OBJECT "${PROJECT_BINARY_DIR}/torch_pch.cpp")
target_link_libraries(torch_pch PRIVATE torch::cpu)
target_precompile_headers(torch_pch PRIVATE
  <ATen/ATen.h> <ATen/Parallel.h> <ATen/core/dispatch/Dispatcher.h>
  <torch/csrc/autograd/custom_function.h> <torch/library.h> <torch/nn/module.h>)

function(use_torch_pch target)
  # A definition that the header was not compiled with would disqualify it.
  set_target_properties(${target} PROPERTIES DEFINE_SYMBOL "")
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fPIC>")
  target_precompile_headers(${target} REUSE_FROM torch_pch)
endfunction()
