if(NOT HONE_CUDA)
  add_library(hone_kernels INTERFACE)
  return()
endif()

# The tests compile these once more, for the CPU.
set(sources adamw.cu cross_entropy.cu dropout.cu fp8.cu nf4.cu rms_norm.cu rope.cu swiglu.cu)
add_library(hone_kernels STATIC card.cu ${sources})
list(TRANSFORM sources PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
set_target_properties(hone_kernels PROPERTIES CUDA_STANDARD 17 HONE_KERNEL_SOURCES "${sources}")
