# One layout serves `cmake --install` and the wheel, whose prefix is the Python package's folder.

include(CMakePackageConfigHelpers)

# Once installed by pip, the package lies beside those of torch and pyarrow. Where they are now is
# spelled out, since CMake leaves out folders inside the checkout, such as .venv.
set(search_path $ORIGIN/../lib $ORIGIN/../../torch/lib $ORIGIN/../../torch.libs $ORIGIN/../../pyarrow)
list(TRANSFORM CUDART_FOLDERS PREPEND $ORIGIN/../../)
list(APPEND search_path ${CUDART_FOLDERS})
if(NOT SPARSELOOM_WHEEL)
  cmake_path(GET SPARSELOOM_CUDART PARENT_PATH cudart_folder)
  list(APPEND search_path "${TORCH_DIR}/lib" "${TORCH_DIR}.libs" ${ARROW_DIR} ${cudart_folder})
endif()
# A search path of the build's own would be padded with empty entries, which mean the working folder.
set(binaries sparseloom)
if(SPARSELOOM_TRAINER)
  list(APPEND binaries sparseloom_training sparseloom_executable)
endif()
set_target_properties(${binaries} PROPERTIES INSTALL_RPATH "${search_path}" BUILD_WITH_INSTALL_RPATH ON)

install(TARGETS sparseloom sparseloom_headers EXPORT sparseloomTargets LIBRARY DESTINATION lib)
# The package reads this before it loads the binaries, which other versions could not link.
set(BUILT_FOR "${SPARSELOOM_PACKAGE_DIR}/lib/built_for.json")
file(CONFIGURE OUTPUT "${BUILT_FOR}" CONTENT
     [[{"torch": "${TORCH_VERSION}", "cuda": "${CUDA_MAJOR}", "pyarrow": "${ARROW_MAJOR}"}]])
install(FILES "${BUILT_FOR}" DESTINATION lib)
install(DIRECTORY csrc/include/sparseloom DESTINATION include)

configure_file(cmake/sparseloomConfig.cmake.in sparseloomConfig.cmake @ONLY)
write_basic_package_version_file(sparseloomConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT sparseloomTargets NAMESPACE sparseloom:: DESTINATION lib/cmake/sparseloom)
install(FILES cmake/Torch.cmake "${PROJECT_BINARY_DIR}/sparseloomConfig.cmake"
              "${PROJECT_BINARY_DIR}/sparseloomConfigVersion.cmake"
        DESTINATION lib/cmake/sparseloom)

if(SPARSELOOM_TRAINER)
  set_target_properties(sparseloom_training PROPERTIES EXPORT_NAME run)
  install(TARGETS sparseloom_training EXPORT sparseloomTargets LIBRARY DESTINATION lib)
  install(TARGETS sparseloom_executable RUNTIME DESTINATION bin)
  install(DIRECTORY configs DESTINATION share/sparseloom)
endif()
