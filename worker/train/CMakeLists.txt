add_library(hone_train STATIC
  evaluation.cpp held_out_answers.cpp passes.cpp reference_scores.cpp step_feed.cpp strategies.cpp train_loop.cpp
  checkpoint/checkpoint.cpp checkpoint/saver.cpp
  report/history.cpp report/model_card.cpp report/profile_table.cpp report/profiler.cpp
  report/step_monitor.cpp report/work_meter.cpp
  rollouts/advantages.cpp rollouts/rewards.cpp rollouts/rollouts.cpp)
target_link_libraries(hone_train PUBLIC hone_engine hone_optim)
hone_uses_torch(hone_train)

# The whole program but its device. tests/standin links it once more.
add_library(hone_trainer_main OBJECT main.cpp)
target_link_libraries(hone_trainer_main PUBLIC hone_export hone_self_test hone_train)
hone_uses_torch(hone_trainer_main)

add_executable(hone-trainer)
target_link_libraries(hone-trainer PRIVATE hone_trainer_main hone_device hone_own_account)
