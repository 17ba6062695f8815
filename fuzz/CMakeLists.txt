# Tracing comparisons would slow the host's kernels many times over, so all code counts its edges, and only the readers
# of text also trace.
foreach(target convprim convprim_bench_core)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize-coverage=inline-8bit-counters,pc-table>")
endforeach()
target_compile_options(convprim_bench_core PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fsanitize-coverage=trace-cmp>)
set_property(SOURCE ../src/api/tuning_file.cpp TARGET_DIRECTORY convprim
             APPEND PROPERTY COMPILE_OPTIONS -fsanitize-coverage=trace-cmp)

find_package(nlohmann_json 3.9 REQUIRED)
add_custom_target(convprim_fuzzers)
foreach(name planning layers tuning_file parsers)
  add_executable(convprim_fuzz_${name} ${name}.cpp)
  target_compile_options(convprim_fuzz_${name} PRIVATE -fsanitize=fuzzer)
  target_link_options(convprim_fuzz_${name} PRIVATE -fsanitize=fuzzer)
  if(name MATCHES "planning|layers")
    target_link_libraries(convprim_fuzz_${name} PRIVATE convprim_stand_in_cards)
  endif()
  target_link_libraries(convprim_fuzz_${name} PRIVATE convprim_bench_core)
  add_dependencies(convprim_fuzzers convprim_fuzz_${name})
endforeach()
target_sources(convprim_fuzz_parsers PRIVATE ../cli/request.cpp ../cli/parts.cpp ../cli/tasks.cpp ../cli/log_file.cpp)
target_include_directories(convprim_fuzz_parsers PRIVATE ../cli)
target_link_libraries(convprim_fuzz_parsers PRIVATE nlohmann_json::nlohmann_json)
