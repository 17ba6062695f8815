if(NOT TARGET example_common)
  return()
endif()
add_executable(resnet resnet.cpp)
target_link_libraries(resnet PRIVATE example_common)
target_include_directories(resnet PRIVATE ${PROJECT_SOURCE_DIR})  # for the progress bar

find_package(Python3 QUIET COMPONENTS Interpreter)
if(Python3_FOUND)
  add_test(NAME resnet COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/test_resnet.py $<TARGET_FILE:resnet>)
  set_tests_properties(resnet PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endif()
