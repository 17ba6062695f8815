# The library to preload into cuDNN's clients. It needs cuDNN's headers to build, and finds cuDNN itself at run time.
if(NOT CONVPRIM_WITH_CUDA)
  return()
endif()
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})  # cuDNN 9 or later
if(NOT CUDNN_INCLUDE_DIR)
  message(STATUS "convprim: not building libconvprim_cudnn.so, which needs the headers of cuDNN 9")
  return()
endif()
include_directories(SYSTEM ${CUDNN_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})

add_library(convprim_cudnn SHARED entry_points.cpp real_cudnn.cpp translation.cpp)
target_link_libraries(convprim_cudnn PRIVATE convprim::convprim ${CMAKE_DL_LIBS})
file(STRINGS ${CUDNN_INCLUDE_DIR}/cudnn_version.h major_line REGEX "^#define CUDNN_MAJOR ")
string(REGEX MATCH "[0-9]+" cudnn_major "${major_line}")
configure_file(exports.map.in exports.map @ONLY)
target_link_options(convprim_cudnn PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)

if(CONVPRIM_TESTS)
  add_test(NAME cudnn_preload_versions COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/test/check-versions
    ${CMAKE_C_COMPILER} $<TARGET_FILE:convprim_cudnn> ${cudnn_major})
endif()

find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR})
if(CONVPRIM_TESTS AND CUDNN_LIBRARY)
  add_executable(convprim_cudnn_test test/client.cpp)
  target_compile_options(convprim_cudnn_test PRIVATE -O0)
  target_link_libraries(convprim_cudnn_test PRIVATE convprim::convprim ${CUDNN_LIBRARY} CUDA::cudart_static)
  add_test(NAME cudnn_preload
    COMMAND ${CMAKE_COMMAND} -E env LD_PRELOAD=$<TARGET_FILE:convprim_cudnn> $<TARGET_FILE:convprim_cudnn_test>)
  set_tests_properties(cudnn_preload PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "there is no GPU")
endif()
