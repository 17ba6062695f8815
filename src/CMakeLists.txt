# Every source under this folder is part of the library. Those named *.cu or *_gpu.cpp need the CUDA Toolkit.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
if(CONVPRIM_WITH_CUDA)
  file(GLOB_RECURSE kernels CONFIGURE_DEPENDS *.cu)
  convprim_set_architectures(${kernels})
  list(APPEND sources ${kernels})
  list(FILTER sources EXCLUDE REGEX "/no_cuda\\.cpp$")
else()
  list(FILTER sources EXCLUDE REGEX "_gpu\\.cpp$")
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(nlohmann_json 3.9 QUIET)
if(nlohmann_json_FOUND)
  list(FILTER sources EXCLUDE REGEX "/no_tuning_file\\.cpp$")
else()
  message(STATUS "convprim: building without tuning files, which need nlohmann/json (3.9 or later)")
  list(FILTER sources EXCLUDE REGEX "/tuning_file\\.cpp$")
endif()
set_source_files_properties(api/tuning_file.cpp PROPERTIES COMPILE_OPTIONS -Os)  # it is large, and seldom runs

# Whether an element falls in a vector or in the tail of a row depends on the threads, and must not change its rounding.
set_source_files_properties(cpu/view.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

add_library(convprim SHARED ${sources})
add_library(convprim::convprim ALIAS convprim)
foreach(header algorithm cmath functional memory optional stdexcept string vector)
  target_precompile_headers(convprim PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<${header}$<ANGLE-R>>")
endforeach()
set_source_files_properties(api/tuning_file.cpp cpu/view.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)  # their flags differ
target_include_directories(convprim
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(convprim PRIVATE OpenMP::OpenMP_CXX $<TARGET_NAME_IF_EXISTS:nlohmann_json::nlohmann_json> ${CMAKE_DL_LIBS})
target_link_options(convprim PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/convprim.map)
if(NOT CONVPRIM_SANITIZE)
  target_link_options(convprim PRIVATE $<$<CONFIG:Release>:LINKER:--strip-all>)  # the names of templates take 2 MB
endif()
set_target_properties(convprim PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION 0  # programs that were built against an earlier version keep running
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/convprim.map
  LINKER_LANGUAGE CXX
  CXX_VISIBILITY_PRESET hidden
  CUDA_VISIBILITY_PRESET hidden)
if(CONVPRIM_WITH_CUDA)
  target_compile_definitions(convprim PRIVATE CONVPRIM_WITH_CUDA $<$<CONFIG:Debug>:CONVPRIM_BOUNDED_WAITS>)
  target_link_libraries(convprim PRIVATE CUDA::cudart_static)
endif()
