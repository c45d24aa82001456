# The pyarrow wheel holds Arrow and Parquet under versioned names only.
file(GLOB arrow_libraries CONFIGURE_DEPENDS "${ARROW_DIR}/libarrow.so.*00" "${ARROW_DIR}/libparquet.so.*00")
if(NOT arrow_libraries)
  message(FATAL_ERROR "pyarrow is not installed for ${Python_EXECUTABLE}; run `make build`.")
endif()
string(REGEX MATCH "([0-9]+)00$" version "${arrow_libraries}")
set(ARROW_MAJOR ${CMAKE_MATCH_1} PARENT_SCOPE)
add_library(arrow::arrow INTERFACE IMPORTED GLOBAL)
target_include_directories(arrow::arrow INTERFACE "${ARROW_DIR}/include")
target_link_libraries(arrow::arrow INTERFACE ${arrow_libraries})

find_package(Iconv REQUIRED)

# What reads users' files needs no autograd, and is fuzzed on its own.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS config/*.cpp io/*.cpp data/*.cpp init/*.cpp)
list(FILTER sources EXCLUDE REGEX /init/contest/)
add_library(sparseloom_data STATIC ${sources})
target_include_directories(sparseloom_data PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(sparseloom_data
  PUBLIC nlohmann_json::nlohmann_json sparseloom_headers torch::cpu
  PRIVATE arrow::arrow Iconv::Iconv Threads::Threads)
compile_by_folder(sparseloom_data 12)
# This one file needs libsparseloom, which the fuzz tests do not link.
set_source_files_properties(io/storage/safetensors.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS model/*.cpp serve/*.cpp train/*.cpp init/contest/*.cpp cli/*.cpp)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
add_library(sparseloom_training SHARED ${sources})
compile_by_folder(sparseloom_training 50)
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
