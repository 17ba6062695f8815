# What the examples that train on Fashion-MNIST share.
find_package(ZLIB QUIET)
if(NOT ZLIB_FOUND)
  message(STATUS "convprim: not building the LeNet and ResNet examples, which need zlib")
  return()
endif()
add_library(example_common STATIC dataset.cpp training.cpp)
target_include_directories(example_common PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(example_common PUBLIC convprim::convprim PRIVATE ZLIB::ZLIB)
