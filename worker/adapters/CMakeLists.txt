add_library(hone_adapters STATIC blueprint.cpp lora.cpp)
target_link_libraries(hone_adapters PUBLIC hone_models)
hone_uses_torch(hone_adapters)
