# Every source under this folder, but for stand_in/, is part of one program. Those named *_gpu.cpp call the CUDA runtime.
find_package(Catch2 QUIET)
if(NOT Catch2_FOUND)
  message(STATUS "convprim: not building the tests, which need Catch2 (2.13 or 3)")
  return()
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/stand_in/")
if(NOT CONVPRIM_WITH_CUDA)
  list(FILTER sources EXCLUDE REGEX "_gpu\\.cpp$")
endif()
# The tests link what the library exports. src/ is there for its header-only index arithmetic, and for the files that
# runtime_test.cpp runs over a stand-in for the driver.
add_executable(convprim_tests ${sources} ../src/runtime/cards.cpp ../src/runtime/context.cpp ../src/runtime/device_scope.cpp)
target_include_directories(convprim_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(convprim_tests PRIVATE convprim Catch2::Catch2 OpenMP::OpenMP_CXX Threads::Threads)
if(CONVPRIM_WITH_CUDA)
  target_link_libraries(convprim_tests PRIVATE CUDA::cudart_static)
  set_source_files_properties(promises_test.cpp select_test.cpp PROPERTIES COMPILE_DEFINITIONS CONVPRIM_WITH_CUDA)
endif()

# Optimising a test takes longer than running it. Only the loops over elements are worth it.
target_compile_options(convprim_tests PRIVATE -O0)
set_source_files_properties(harness/oracle.cpp harness/values.cpp harness/device.cpp harness/huge.cpp harness/oddities.cpp
                            PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
target_precompile_headers(convprim_tests PRIVATE harness/catch.h <functional> <map> <optional> <set>)
set_source_files_properties(harness/main.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)  # it configures Catch2

# One CTest test per case, so that they run side by side.
include(Catch)
set(properties SKIP_RETURN_CODE 77 ENVIRONMENT OMP_WAIT_POLICY=passive)
catch_discover_tests(convprim_tests TEST_SPEC "~[gpu]~[.]" PROPERTIES ${properties} LABELS host)
catch_discover_tests(convprim_tests TEST_SPEC "[gpu]~[huge]~[turing]~[.]" PROPERTIES ${properties} LABELS gpu)
# Any card can run these as a T4 would.
catch_discover_tests(convprim_tests TEST_SPEC "[turing]"
                     PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT CONVPRIM_CARD=t4 LABELS gpu)
# These take up to 30 GB each.
catch_discover_tests(convprim_tests TEST_SPEC "[huge]" PROPERTIES ${properties} LABELS gpu RESOURCE_LOCK gpu_memory)

if(CONVPRIM_WITH_CUDA)
  add_subdirectory(stand_in)
endif()
