add_library(hone_host_kernels STATIC host.cpp host_attention.cpp)
# arch/plan/kernel_choice.cpp plans these only for a processor that has the instructions.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(hone_host_kernels PRIVATE -mavx2 -mfma -mf16c)
endif()
target_compile_options(hone_host_kernels PRIVATE -O2 -fno-math-errno -ffp-contract=fast)

if(NOT HONE_CUDA)
  add_library(hone_kernels INTERFACE)
  return()
endif()

# The stand-in device compiles these once more, for the CPU.
set(sources adamw.cu cross_entropy.cu dropout.cu fp8.cu nf4.cu norm.cu rope.cu swiglu.cu)
add_library(hone_kernels STATIC card.cu ${sources})
list(TRANSFORM sources PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
set_target_properties(hone_kernels PROPERTIES CUDA_STANDARD 17 HONE_KERNEL_SOURCES "${sources}")
