# Programs that run the library's host code for GPUs over stand-ins for CUDA, and so need no GPU.
set(library ${PROJECT_SOURCE_DIR}/src)
add_executable(convprim_stand_in_test runtime.cpp
  ${library}/runtime/context.cpp ${library}/runtime/cufft_gpu.cpp ${library}/runtime/launch_gpu.cpp
  ${library}/runtime/scratch_gpu.cpp)
target_include_directories(convprim_stand_in_test PRIVATE ${PROJECT_SOURCE_DIR}/include ${library})
target_include_directories(convprim_stand_in_test SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(convprim_stand_in_test PRIVATE -O0)
add_test(NAME runtime_stand_ins COMMAND convprim_stand_in_test)

# A program that links this has the library's own objects, and the GPUs of cards.cpp. The linker takes the first of two
# definitions, which is that file's.
add_library(convprim_stand_in_cards OBJECT cards.cpp)
target_include_directories(convprim_stand_in_cards PRIVATE ${PROJECT_SOURCE_DIR}/include ${library})
target_link_libraries(convprim_stand_in_cards
  PUBLIC CUDA::cudart_static
  INTERFACE "$<FILTER:$<TARGET_OBJECTS:convprim>,EXCLUDE,cmake_pch>" OpenMP::OpenMP_CXX)
target_link_options(convprim_stand_in_cards INTERFACE LINKER:--allow-multiple-definition)
add_dependencies(convprim_stand_in_cards convprim)

if(CONVPRIM_PROGRAMS)
  add_executable(convprim_launch_test launches.cpp)
  target_link_libraries(convprim_launch_test PRIVATE convprim_stand_in_cards convprim_bench_core)
  add_test(NAME launches COMMAND convprim_launch_test)
  set_tests_properties(launches PROPERTIES LABELS host)
endif()
