# A user's project, in C alone.
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES C)

if(FETCH_FROM)
  include(FetchContent)
  FetchContent_Declare(convprim SOURCE_DIR ${FETCH_FROM})
  FetchContent_MakeAvailable(convprim)
else()
  find_package(convprim 0.1 REQUIRED)
endif()
add_executable(outside outside.c)
target_link_libraries(outside PRIVATE convprim::convprim)
