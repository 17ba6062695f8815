# The extension modules. A wheel carries the library beside them; a plain build puts the package in python/ for the tests.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS core.cpp core_convolution.cpp core_norm.cpp)
target_link_libraries(_core PRIVATE convprim::convprim)
file(GLOB torch_sources CONFIGURE_DEPENDS torch/*.cpp)
nanobind_add_module(_torch NB_SUPPRESS_WARNINGS NOMINSIZE ${torch_sources})
target_link_libraries(_torch PRIVATE convprim::convprim ${CMAKE_DL_LIBS})
set_target_properties(_core _torch PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/convprim
  INSTALL_RPATH $ORIGIN)

if(SKBUILD)
  install(TARGETS _core _torch DESTINATION convprim)
  install(PROGRAMS $<TARGET_FILE:convprim> RENAME $<TARGET_SONAME_FILE_NAME:convprim> DESTINATION convprim)
  return()
endif()

file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} convprim/*.py convprim/torch)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/convprim)
foreach(entry IN LISTS entries)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${entry} ${CMAKE_CURRENT_BINARY_DIR}/${entry} SYMBOLIC)
endforeach()
# The entry point of pyproject.toml, by which torch.compile finds the backend.
set(metadata ${CMAKE_CURRENT_BINARY_DIR}/convprim.dist-info)
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: convprim\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "[torch_dynamo_backends]\nconvprim = convprim.torch.compile:backend\n")
if(CONVPRIM_TESTS)
  add_test(NAME python COMMAND Python::Interpreter -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/test)
  set_tests_properties(python PROPERTIES
    COST 1000  # it is the longest by far, so it starts first
    ENVIRONMENT "PYTHONPATH=${CMAKE_CURRENT_BINARY_DIR};OMP_WAIT_POLICY=passive")
  if(TARGET convprim_bench AND CMAKE_GENERATOR STREQUAL "Ninja")
    add_test(NAME refit_model
      COMMAND Python::Interpreter -B -m pytest -q -p no:cacheprovider ${PROJECT_SOURCE_DIR}/bench/test)
    set_tests_properties(refit_model PROPERTIES
      SKIP_REGULAR_EXPRESSION "1 skipped" ENVIRONMENT CONVPRIM_BUILD=${PROJECT_BINARY_DIR})
  endif()
  if(TARGET convprim_cudnn)
    add_test(NAME cudnn_preload_pytorch
      COMMAND Python::Interpreter -B -m pytest -q -p no:cacheprovider ${PROJECT_SOURCE_DIR}/compat/test)
    set_tests_properties(cudnn_preload_pytorch PROPERTIES
      LABELS gpu SKIP_REGULAR_EXPRESSION "1 skipped" ENVIRONMENT CONVPRIM_PRELOAD=$<TARGET_FILE:convprim_cudnn>)
  endif()
endif()
