add_library(hone_train STATIC
  arithmetic.cpp batch_builder.cpp cadence.cpp checkpoint.cpp compute.cpp device_memory.cpp
  evaluation.cpp generation.cpp history.cpp image_feed.cpp job_model.cpp kernel_planning.cpp
  model_card.cpp objective.cpp
  profile_table.cpp profiler.cpp saver.cpp search.cpp step_monitor.cpp token_choice.cpp training.cpp)
target_link_libraries(hone_train PUBLIC hone_adapters hone_data hone_optim hone_parallel)
hone_uses_torch(hone_train)

# The whole program but its device. tests/standin links it once more.
add_library(hone_trainer_main OBJECT main.cpp)
target_link_libraries(hone_trainer_main PUBLIC hone_export hone_self_test hone_train)
hone_uses_torch(hone_trainer_main)

add_executable(hone-trainer)
target_link_libraries(hone-trainer PRIVATE hone_trainer_main hone_device hone_own_account)
