# CONVPRIM_SANITIZE and CONVPRIM_FUZZ. .ci/check-sanitizers shows their use.
if(CONVPRIM_SANITIZE)
  set(flags -fsanitize=${CONVPRIM_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${flags}>")
  add_link_options(-fsanitize=${CONVPRIM_SANITIZE})
  set(CMAKE_C_LINK_EXECUTABLE ${CMAKE_CXX_LINK_EXECUTABLE})  # the library needs the C++ part of their runtime
  if(CONVPRIM_SANITIZE MATCHES undefined)
    # nvcc's host compiler may not be the one that links, so its checks must need no runtime.
    add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fsanitize=signed-integer-overflow;-Xcompiler=-fsanitize=float-cast-overflow;-Xcompiler=-fsanitize-undefined-trap-on-error>")
  endif()
endif()

if(CONVPRIM_FUZZ)
  if(NOT (CMAKE_CXX_COMPILER_ID MATCHES Clang AND CONVPRIM_WITH_CUDA AND CONVPRIM_SANITIZE AND CONVPRIM_PROGRAMS AND CONVPRIM_TESTS))
    message(FATAL_ERROR "CONVPRIM_FUZZ needs clang++, the CUDA Toolkit, CONVPRIM_SANITIZE, CONVPRIM_PROGRAMS and CONVPRIM_TESTS")
  endif()
  # Such a build runs on stand-ins for GPUs alone, so the kernels need no code.
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-fdevice-syntax-only>")
  set(CONVPRIM_CARDS 90)
endif()
