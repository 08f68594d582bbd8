hone_embed(report/page.css)

add_library(hone_client STATIC
  client.cpp local_images.cpp local_inputs.cpp output_folder.cpp mlflow.cpp push.cpp
  reward_command.cpp sweep.cpp tensorboard.cpp
  recipes/axolotl.cpp recipes/llama_factory.cpp recipes/recipe.cpp
  report/page.cpp report/saved_run.cpp page.css.inc)
target_include_directories(hone_client PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(hone_client PUBLIC hone_rpc PRIVATE hone_data hone_hub hone_report)
target_precompile_headers(hone_client REUSE_FROM hone_rpc)
hone_unity(hone_client)

add_executable(hone
  cli/administration.cpp cli/check.cpp cli/commands.cpp cli/doctor.cpp cli/doctor_device.cpp
  cli/dry_run.cpp cli/export.cpp cli/following.cpp cli/generate.cpp cli/init.cpp cli/listings.cpp cli/logs.cpp
  cli/main.cpp cli/model_job.cpp
  cli/present.cpp cli/private_service.cpp cli/progress.cpp cli/report.cpp cli/run.cpp
  cli/push.cpp cli/scorer.cpp cli/sweep.cpp cli/tables.cpp)
target_link_libraries(hone PRIVATE hone_client hone_report hone_staging)
target_precompile_headers(hone REUSE_FROM hone_rpc)
hone_unity(hone)

hone_light_optimisation(hone_client hone)
