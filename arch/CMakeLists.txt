file(GLOB described RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS families/*.cpp layers/*.cpp)
add_library(hone_arch STATIC
  architecture.cpp dropouts.cpp lora_config.cpp lora_targets.cpp modules.cpp stored_weights.cpp trained.cpp kernels/kernel_plan.cpp
  plan/flops.cpp plan/generation.cpp plan/images.cpp plan/kernel_choice.cpp plan/memory.cpp plan/planner.cpp plan/resident.cpp
  plan/sharing.cpp ${described})
target_link_libraries(hone_arch PUBLIC hone_common)
target_precompile_headers(hone_arch REUSE_FROM hone_common)
hone_unity(hone_arch)
