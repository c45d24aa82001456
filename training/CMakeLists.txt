# The pyarrow wheel holds Arrow and Parquet under versioned names only.
file(GLOB arrow_libraries CONFIGURE_DEPENDS "${ARROW_DIR}/libarrow.so.*00" "${ARROW_DIR}/libparquet.so.*00")
if(NOT arrow_libraries)
  message(FATAL_ERROR "pyarrow is not installed for ${Python_EXECUTABLE}; run `make build`.")
endif()
add_library(arrow::arrow INTERFACE IMPORTED GLOBAL)
target_include_directories(arrow::arrow INTERFACE "${ARROW_DIR}/include")
target_link_libraries(arrow::arrow INTERFACE ${arrow_libraries})

find_package(Iconv REQUIRED)
find_package(Threads REQUIRED)

# What reads users' files needs no autograd, and is fuzzed on its own.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS config/*.cpp io/*.cpp data/*.cpp init/*.cpp)
list(FILTER sources EXCLUDE REGEX /init/contest/)
add_library(sparseloom_data STATIC ${sources})
target_include_directories(sparseloom_data PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(sparseloom_data
  PUBLIC nlohmann_json::nlohmann_json sparseloom_headers torch::cpu
  PRIVATE arrow::arrow Iconv::Iconv Threads::Threads)

# The files of a folder are compiled together, so that torch's headers are paid for once.
add_library(sparseloom_training SHARED)
foreach(folder IN ITEMS model model/layers model/objectives serve train train/report init/contest cli)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
  target_sources(sparseloom_training PRIVATE ${sources})
  cmake_path(GET folder FILENAME group)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
endforeach()
set_target_properties(sparseloom_training PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
use_torch_pch(sparseloom_training)
target_compile_definitions(sparseloom_training PRIVATE
  SPARSELOOM_VERSION="${PROJECT_VERSION}" $<$<BOOL:${SPARSELOOM_CUDA}>:SPARSELOOM_CUDA>)
target_link_libraries(sparseloom_training PRIVATE sparseloom_data sparseloom::sparseloom arrow::arrow)
target_link_libraries(sparseloom_training INTERFACE sparseloom_headers)
target_link_options(sparseloom_training PRIVATE LINKER:--no-undefined)

add_executable(sparseloom_executable cli/main.cpp)
target_include_directories(sparseloom_executable PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(sparseloom_executable PRIVATE sparseloom_headers ${CMAKE_DL_LIBS})
add_dependencies(sparseloom_executable sparseloom_training)
set_target_properties(sparseloom_executable PROPERTIES
  OUTPUT_NAME sparseloom RUNTIME_OUTPUT_DIRECTORY "${SPARSELOOM_PACKAGE_DIR}/bin")
