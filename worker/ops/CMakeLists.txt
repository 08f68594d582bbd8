# Programs link a device themselves: hone_device, or the stand-in.
add_library(hone_ops STATIC
  adamw.cpp attention.cpp autograd.cpp codebook.cpp cross_entropy.cpp dispatch.cpp dropout.cpp fp8.cpp
  linear.cpp nf4.cpp norm.cpp padded_attention.cpp product.cpp rope.cpp swiglu.cpp transfer.cpp
  wide_lora.cpp)
target_link_libraries(hone_ops PUBLIC hone_host_kernels hone_arch Torch::Torch)

hone_uses_torch(hone_ops)
