add_executable(convprim_demo demo.c)
target_link_libraries(convprim_demo PRIVATE convprim::convprim m)
add_test(NAME demo COMMAND convprim_demo)
