include(CMakePackageConfigHelpers)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/evenmoe)
install(TARGETS evenmoe EXPORT evenmoe-targets)
install(TARGETS evenmoe_mpi EXPORT evenmoe-mpi-targets)
install(DIRECTORY include/evenmoe TYPE INCLUDE)
install(EXPORT evenmoe-targets NAMESPACE evenmoe:: DESTINATION ${config_dir})
install(EXPORT evenmoe-mpi-targets NAMESPACE evenmoe:: DESTINATION ${config_dir})
configure_package_config_file(cmake/evenmoe-config.cmake.in evenmoe-config.cmake
  INSTALL_DESTINATION ${config_dir})
write_basic_package_version_file(evenmoe-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/evenmoe-config.cmake
              ${PROJECT_BINARY_DIR}/evenmoe-config-version.cmake
        DESTINATION ${config_dir})
