find_package(Eigen3 REQUIRED NO_MODULE)
find_package(CLI11 REQUIRED)

foreach(list layers more_layers h100_peer_times)
  file(READ ${list}.csv ${list})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${list}.csv)
endforeach()
configure_file(built_in.cpp.in built_in.cpp @ONLY)

# All but main and the peers, for the command and the tests to share.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
file(GLOB words CONFIGURE_DEPENDS ../src/words/*.cpp)
add_library(convprim_bench_core STATIC ${sources} ${words} ${CMAKE_CURRENT_BINARY_DIR}/built_in.cpp)
target_include_directories(convprim_bench_core PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(convprim_bench_core PUBLIC convprim::convprim PRIVATE Eigen3::Eigen ${CMAKE_DL_LIBS})
# None of this code is timed, and it compiles in half the time.
target_compile_options(convprim_bench_core PUBLIC $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<CONFIG:Release>>:-O1>)
if(CONVPRIM_WITH_CUDA)
  convprim_set_architectures(${CMAKE_CURRENT_SOURCE_DIR}/gpu_device.cu)
  target_sources(convprim_bench_core PRIVATE gpu_device.cu)
  target_compile_definitions(convprim_bench_core PRIVATE CONVPRIM_WITH_CUDA)
  target_link_libraries(convprim_bench_core PRIVATE CUDA::cudart_static)
endif()

add_executable(convprim_bench main.cpp)
target_link_libraries(convprim_bench PRIVATE convprim_bench_core CLI11::CLI11)

if(CONVPRIM_TESTS)
  add_executable(convprim_bench_test test/measure_test.cpp)
  target_link_libraries(convprim_bench_test PRIVATE convprim_bench_core)
  add_test(NAME benchmark COMMAND convprim_bench_test)
endif()

# A folder holds a program of its own, or a peer: a module (see peer.h) that is built where its library is found.
file(GLOB peers CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(peer IN LISTS peers)
  cmake_path(GET peer PARENT_PATH folder)
  cmake_path(GET folder FILENAME name)
  add_subdirectory(${folder})
  if(TARGET convprim_bench_${name})
    add_dependencies(convprim_bench convprim_bench_${name})
  endif()
endforeach()
