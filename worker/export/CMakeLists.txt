add_library(hone_export STATIC export.cpp gguf_adapter.cpp gguf_blocks.cpp gguf_file.cpp
  gguf_model.cpp gguf_settings.cpp gguf_tensors.cpp
  gguf_vocabulary.cpp merged_weights.cpp modelfile.cpp)
target_link_libraries(hone_export PUBLIC hone_adapters hone_data)
hone_uses_torch(hone_export)
