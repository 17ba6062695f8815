find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)

add_executable(convprim_command
  main.cpp request.cpp parts.cpp tasks.cpp log_file.cpp query.cpp bench.cpp tune.cpp check.cpp info.cpp)
set_target_properties(convprim_command PROPERTIES OUTPUT_NAME convprim)
target_link_libraries(convprim_command PRIVATE convprim_bench_core CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(convprim_command PRIVATE
  CONVPRIM_VERSION_TEXT="${PROJECT_VERSION}"
  CONVPRIM_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  CONVPRIM_CUDA_VERSION="$<$<BOOL:${CONVPRIM_WITH_CUDA}>:${CUDAToolkit_VERSION}>")

find_package(Python3 COMPONENTS Interpreter)
if(CONVPRIM_TESTS AND Python3_FOUND)
  foreach(name command tuning logs)
    add_test(NAME ${name} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py)
    set_tests_properties(${name} PROPERTIES
      ENVIRONMENT "CONVPRIM_BIN=$<TARGET_FILE_DIR:convprim_command>;OMP_WAIT_POLICY=passive")
  endforeach()
endif()
