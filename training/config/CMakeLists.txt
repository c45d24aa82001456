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

# Headers are included as "training/...".
add_library(sparseloom_config STATIC error.cpp load.cpp node.cpp)
target_include_directories(sparseloom_config PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(sparseloom_config PUBLIC nlohmann_json::nlohmann_json)
