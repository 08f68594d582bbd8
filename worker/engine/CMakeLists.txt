# Generation and the objectives are in this library too, since each batch of files that includes
# LibTorch takes a while to compile.
file(GLOB users RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS ../generate/*.cpp ../objectives/*.cpp)
add_library(hone_engine STATIC
  batch_builder.cpp device.cpp device_memory.cpp image_feed.cpp image_tables.cpp layout_chooser.cpp loaded_model.cpp outputs.cpp
  scoring.cpp ${users})
target_link_libraries(hone_engine PUBLIC hone_adapters hone_data hone_parallel)
hone_uses_torch(hone_engine)
