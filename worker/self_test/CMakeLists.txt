add_library(hone_self_test STATIC cases.cpp checks.cpp trial.cpp)
target_link_libraries(hone_self_test PUBLIC hone_ops)
hone_uses_torch(hone_self_test)
