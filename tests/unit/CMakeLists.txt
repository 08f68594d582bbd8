find_package(GTest CONFIG REQUIRED)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

function(hone_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE ${test_LIBRARIES} GTest::gmock_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

hone_test(service_test
  SOURCES answer_parts_test.cpp blobs_test.cpp curves_test.cpp files_test.cpp kernel_choice_test.cpp
          queue_model_test.cpp queue_test.cpp ranks_test.cpp sharing_test.cpp
          arch_test.cpp spec_test.cpp tool_calls_test.cpp
  LIBRARIES hone_queue hone_data hone_report)
target_compile_options(service_test PRIVATE -O0)
hone_unity(service_test)

add_library(disk_faults MODULE ../faults/disk_faults.cpp)
add_library(fake_nvml MODULE ../faults/fake_nvml.cpp)
target_include_directories(fake_nvml SYSTEM PRIVATE "${HONE_NVML_INCLUDE_DIR}")
set_target_properties(disk_faults fake_nvml PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")

add_executable(tiles ../probes/tiles.cpp)
target_link_libraries(tiles PRIVATE hone_data)
target_precompile_headers(tiles REUSE_FROM hone_common)

if(NOT HONE_TRAINER)
  return()
endif()

# The same tests of the trainer run on a GPU, if there is one, or else on the CPU, and on the
# stand-in device.
add_library(trainer_tests OBJECT
  attention_test.cpp delta_net_test.cpp experts_test.cpp fp8_test.cpp generator_test.cpp kernels_test.cpp
  objective_test.cpp prefix_test.cpp profile_table_test.cpp quantised_test.cpp updater_test.cpp)
target_link_libraries(trainer_tests PUBLIC hone_self_test hone_train)
hone_uses_torch(trainer_tests)
hone_test(trainer_test LIBRARIES trainer_tests hone_device)

if(HONE_CUDA)
  hone_test(standin_trainer_test SOURCES standin_test.cpp LIBRARIES trainer_tests standin_device)
  hone_uses_torch(standin_trainer_test)
endif()
