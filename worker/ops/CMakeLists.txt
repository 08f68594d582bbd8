# Programs link the kernels themselves, so that the tests can put the CPU build in their place.
add_library(hone_ops STATIC
  adamw.cpp attention.cpp autograd.cpp codebook.cpp cross_entropy.cpp dispatch.cpp dropout.cpp fp8.cpp
  linear.cpp nf4.cpp norm.cpp padded_attention.cpp product.cpp rope.cpp swiglu.cpp wide_lora.cpp)
target_link_libraries(hone_ops PUBLIC hone_shapes Torch::Torch)

# Every target that uses LibTorch reuses this.
target_precompile_headers(hone_ops PRIVATE <ATen/ATen.h> <nlohmann/json.hpp> <fmt/format.h>)
