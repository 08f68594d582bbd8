file(GLOB families RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS families/*.cpp)
add_library(hone_arch STATIC
  architecture.cpp lora_config.cpp modules.cpp stored_weights.cpp trained.cpp kernels/kernel_plan.cpp
  layers/attention.cpp layers/mlp.cpp layers/module.cpp layers/rope.cpp layers/vision.cpp
  plan/flops.cpp plan/kernel_choice.cpp plan/memory.cpp plan/planner.cpp plan/resident.cpp ${families})
target_link_libraries(hone_arch PUBLIC hone_common)
target_precompile_headers(hone_arch REUSE_FROM hone_common)
hone_unity(hone_arch)
