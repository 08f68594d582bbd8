add_library(hone_shapes STATIC
  config_fields.cpp encoder_configs.cpp flops.cpp inventory.cpp kernel_choice.cpp kernel_plan.cpp
  llava_config.cpp lora_config.cpp
  memory.cpp model_config.cpp planner.cpp resident.cpp rope.cpp vision.cpp)
target_link_libraries(hone_shapes PUBLIC hone_common)
target_precompile_headers(hone_shapes REUSE_FROM hone_common)
hone_unity(hone_shapes APART resident.cpp)
