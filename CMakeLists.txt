cmake_minimum_required(VERSION 3.25)
project(Hone VERSION 0.1.0 LANGUAGES C CXX)

option(HONE_CUDA "Build the CUDA kernels" ON)
option(HONE_TESTS "Build the unit tests" ON)
set(HONE_TORCH_DIR "" CACHE PATH "LibTorch 2.11 or later: the folder that holds include/ and lib/")
set(HONE_CARGO_TARGET_DIR "${PROJECT_BINARY_DIR}/cargo" CACHE PATH "Where cargo builds the bridge")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(cmake/Toolchain.cmake)
if(HONE_CUDA)
  # Machine code for Ampere, Ada and Hopper, and PTX for later cards.
  set(CMAKE_CUDA_ARCHITECTURES "80-real;89-real;90" CACHE STRING "The GPUs to build for")
  enable_language(CUDA)
endif()
include(cmake/Dependencies.cmake)
include(cmake/Torch.cmake)

file(CONFIGURE OUTPUT settings/hone/build_settings.h CONTENT [[
#pragma once
#define HONE_VERSION "@PROJECT_VERSION@"
#cmakedefine01 HONE_CUDA
]])
include_directories("${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}/settings")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(shapes)
add_subdirectory(data)
add_subdirectory(server)
add_subdirectory(worker)
add_subdirectory(client)
if(HONE_TESTS)
  enable_testing()
  add_subdirectory(tests/unit)
endif()
