add_library(hone_arch STATIC
  architecture.cpp lora_config.cpp modules.cpp
  families/bart.cpp families/config_fields.cpp families/llava.cpp
  kernels/kernel_plan.cpp
  layers/rope.cpp layers/vision.cpp
  plan/flops.cpp plan/kernel_choice.cpp plan/memory.cpp plan/planner.cpp plan/resident.cpp)
target_link_libraries(hone_arch PUBLIC hone_common)
target_precompile_headers(hone_arch REUSE_FROM hone_common)
hone_unity(hone_arch APART plan/resident.cpp)
