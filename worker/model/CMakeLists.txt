add_library(hone_model STATIC
  block_runner.cpp model.cpp
  layers/bart.cpp layers/gpt2.cpp layers/layers.cpp layers/llama.cpp layers/llava.cpp layers/t5.cpp
  layers/tower.cpp
  weights/base_weights.cpp weights/llava_names.cpp weights/parameters.cpp weights/stored_nf4.cpp
  weights/tensor_io.cpp weights/unit.cpp)
target_link_libraries(hone_model PUBLIC hone_ops)
hone_uses_torch(hone_model)
