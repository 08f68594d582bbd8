add_library(hone_client STATIC client.cpp local_inputs.cpp output_folder.cpp)
target_link_libraries(hone_client PUBLIC hone_rpc hone_data)

add_executable(hone
  cli/check.cpp cli/commands.cpp cli/generate.cpp cli/listings.cpp cli/main.cpp cli/present.cpp
  cli/private_service.cpp cli/progress.cpp cli/run.cpp)
target_link_libraries(hone PRIVATE hone_client hone_hub)
