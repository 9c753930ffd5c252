# Installs the library as the CMake package `foveal`.

include(CMakePackageConfigHelpers)
set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/foveal)

install(TARGETS foveal EXPORT foveal-targets)
install(DIRECTORY include/foveal TYPE INCLUDE)
install(EXPORT foveal-targets NAMESPACE foveal:: DESTINATION ${package_directory})

# A newer release compiles whatever an older one did.
write_basic_package_version_file(foveal-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/foveal-config.cmake ${PROJECT_BINARY_DIR}/foveal-config-version.cmake
  DESTINATION ${package_directory})
