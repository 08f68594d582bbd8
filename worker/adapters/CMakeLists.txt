add_library(hone_adapters STATIC guest_adapter.cpp lora.cpp model_plan.cpp)
target_link_libraries(hone_adapters PUBLIC hone_data hone_model)
hone_uses_torch(hone_adapters)
