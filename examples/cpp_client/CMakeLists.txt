# Builds against an installed Hone:  cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.25)
project(FineTune LANGUAGES C CXX)

find_package(Hone 0.1 REQUIRED)
add_executable(fine_tune fine_tune.cpp)
target_link_libraries(fine_tune PRIVATE Hone::client)
