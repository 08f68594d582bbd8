add_library(hone_train STATIC
  arithmetic.cpp batch_builder.cpp cadence.cpp checkpoint.cpp compute.cpp device_memory.cpp
  evaluation.cpp generation.cpp history.cpp image_feed.cpp job_model.cpp model_card.cpp objective.cpp
  profile_table.cpp profiler.cpp saver.cpp search.cpp step_monitor.cpp token_choice.cpp training.cpp)
target_link_libraries(hone_train PUBLIC hone_adapters hone_data hone_optim hone_parallel)
target_precompile_headers(hone_train REUSE_FROM hone_ops)

add_executable(hone-trainer main.cpp)
target_link_libraries(hone-trainer PRIVATE hone_export hone_train hone_kernels)
target_precompile_headers(hone-trainer REUSE_FROM hone_ops)
