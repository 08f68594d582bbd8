file(GLOB layers RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS layers/*.cpp vision/*.cpp)
add_library(hone_model STATIC
  model.cpp text_stack.cpp ${layers}
  weights/base_weights.cpp weights/parameters.cpp weights/stored_4bit.cpp weights/tensor_io.cpp weights/unit.cpp)
target_link_libraries(hone_model PUBLIC hone_ops)
hone_uses_torch(hone_model)
