add_executable(hone-worker assignment.cpp lease_keeper.cpp machine.cpp main.cpp staging.cpp)
target_link_libraries(hone-worker PRIVATE hone_data hone_hub hone_rpc)
