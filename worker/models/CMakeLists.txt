add_library(hone_models STATIC
  bart.cpp base_weights.cpp block_runner.cpp gpt2.cpp layers.cpp llama.cpp llava.cpp llava_names.cpp
  model.cpp parameters.cpp stored_nf4.cpp t5.cpp tensor_io.cpp tower.cpp unit.cpp)
target_link_libraries(hone_models PUBLIC hone_ops)
hone_uses_torch(hone_models)
