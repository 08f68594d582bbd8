file(GLOB host_sources CONFIGURE_DEPENDS host*.cpp)
add_library(hone_host_kernels STATIC ${host_sources})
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
file(GLOB sources CONFIGURE_DEPENDS *.cu)
list(FILTER sources EXCLUDE REGEX "/card\\.cu$")
add_library(hone_kernels STATIC card.cu ${sources})
set_target_properties(hone_kernels PROPERTIES CUDA_STANDARD 17 HONE_KERNEL_SOURCES "${sources}")
