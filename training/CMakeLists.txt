add_subdirectory(config)
add_subdirectory(data)

# The files of a folder are compiled together, so that torch's headers are paid for once.
add_library(sparseloom_training SHARED)
foreach(folder IN ITEMS cli distributed layers loop model report run)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  target_sources(sparseloom_training PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
endforeach()
set_target_properties(sparseloom_training PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
use_torch_pch(sparseloom_training)
target_compile_definitions(sparseloom_training PRIVATE
  SPARSELOOM_VERSION="${PROJECT_VERSION}" $<$<BOOL:${SPARSELOOM_CUDA}>:SPARSELOOM_CUDA>)
target_link_libraries(sparseloom_training PRIVATE sparseloom::sparseloom sparseloom_data arrow::arrow)
target_link_options(sparseloom_training PRIVATE LINKER:--no-undefined)

add_executable(sparseloom_executable main.cpp)
target_include_directories(sparseloom_executable PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(sparseloom_executable PRIVATE sparseloom_training)
# A wheel's libraries find torch and Arrow only once they are installed.
target_link_options(sparseloom_executable PRIVATE LINKER:--allow-shlib-undefined)
set_target_properties(sparseloom_executable PROPERTIES
  OUTPUT_NAME sparseloom RUNTIME_OUTPUT_DIRECTORY "${SPARSELOOM_PACKAGE_DIR}/bin")
