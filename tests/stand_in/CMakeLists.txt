# A second copy of the package, whose library has a stand-in for cuda:0 and emulated kernels. It is
# used by putting its folder on PYTHONPATH.
if(NOT SPARSELOOM_CUDA OR NOT TARGET emulation_scheduler)
  return()
endif()

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/*.cu")
list(FILTER kernels EXCLUDE REGEX "/cub\\.cu$")
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
add_library(stand_in_kernels OBJECT ${kernels} ../emulation/cub.cpp
  "${PROJECT_SOURCE_DIR}/csrc/core/cuda/runtime.cpp")
target_link_libraries(stand_in_kernels PRIVATE emulation_scheduler sparseloom_private_headers torch::headers)
target_compile_options(stand_in_kernels PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas)

add_library(stand_in_device OBJECT device.cpp memory.cpp torch_ops.cpp)
target_link_libraries(stand_in_device PRIVATE emulation_scheduler torch::cpu)
use_torch_pch(stand_in_device)

set(package "${PROJECT_BINARY_DIR}/stand-in/sparseloom")
add_library(stand_in SHARED)
# Torch's CUDA library loads first, so that its kernels are there to be replaced.
target_link_libraries(stand_in PRIVATE
  sparseloom_portable_objects stand_in_kernels stand_in_device emulation_scheduler torch::cpu
  -Wl,--push-state,--no-as-needed "${TORCH_DIR}/lib/libtorch_cuda.so" -Wl,--pop-state)
set_target_properties(stand_in PROPERTIES OUTPUT_NAME sparseloom LIBRARY_OUTPUT_DIRECTORY "${package}/lib")

file(MAKE_DIRECTORY "${package}/lib" "${package}/bin" "${package}/datasets" "${package}/nn")
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/torch_ext/sparseloom"
     "${PROJECT_SOURCE_DIR}/torch_ext/sparseloom/*.py")
foreach(module IN LISTS modules)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/torch_ext/sparseloom/${module}" "${package}/${module}" SYMBOLIC)
endforeach()
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/sitecustomize.py" "${package}/../sitecustomize.py" SYMBOLIC)
configure_file("${BUILT_FOR}" "${package}/lib" COPYONLY)

# Copies, since a binary looks for the library beside its own file.
if(SPARSELOOM_TRAINER)
  add_custom_target(stand_in_trainer ALL
    COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:sparseloom_training> "${package}/lib"
    COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:sparseloom_executable> "${package}/bin")
  add_dependencies(stand_in_trainer sparseloom_executable)
endif()
