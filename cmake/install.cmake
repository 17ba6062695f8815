# What `cmake --install` and CPack deliver. Every path is relative to the prefix, so an installed tree can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

add_custom_target(convprim_installed)  # builds all that is installed
add_dependencies(convprim_installed convprim)

install(TARGETS convprim EXPORT convprim INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

if(TARGET convprim_command)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(convprim_command PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
  install(TARGETS convprim_command)
  add_dependencies(convprim_installed convprim_command)
endif()

if(TARGET convprim_cudnn)
  set_target_properties(convprim_cudnn PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS convprim_cudnn)
  add_dependencies(convprim_installed convprim_cudnn)
endif()

# The library has no dependency that a client must find, so its export is the whole package file.
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/convprim)
install(EXPORT convprim NAMESPACE convprim:: FILE convprim-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(convprim-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/convprim-config-version.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH pkgconfig_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/convprim.pc.in convprim.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/convprim.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ DEB)
  set(CPACK_PACKAGE_VENDOR "the convprim authors")
  set(CPACK_PACKAGE_CONTACT ${CPACK_PACKAGE_VENDOR})
  set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
  set(CPACK_PACKAGE_FILE_NAME convprim-${PROJECT_VERSION}-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_STRIP_FILES ON)
  if(CONVPRIM_WITH_CUDA AND NOT later IN_LIST CONVPRIM_CARDS)
    # A package that serves only some cards says so in its name.
    list(JOIN CONVPRIM_CARDS ".sm" cards)
    string(APPEND CPACK_PACKAGE_FILE_NAME -sm${cards})
    set(CPACK_DEBIAN_PACKAGE_RELEASE sm${cards})
  endif()
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION libs)
  set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "A C library of convolution, pooling and activations, with its headers and its command.")
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)  # which also has dpkg run ldconfig
  include(CPack)
endif()
