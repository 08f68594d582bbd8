cmake_minimum_required(VERSION 3.25)
project(Hone VERSION 0.1.0 DESCRIPTION "A self-hosted fine-tuning service" LANGUAGES C CXX)

include(CMakeDependentOption)
option(HONE_TRAINER "Build hone-trainer, the one program that needs LibTorch" ON)
cmake_dependent_option(HONE_CUDA "Build the CUDA kernels" ON HONE_TRAINER OFF)
option(HONE_TESTS "Build the unit tests and the benchmark" ON)
option(HONE_UNITY "Compile sources in batches, which is quicker from nothing" ON)
option(HONE_FUZZ "Link the fuzz targets with libFuzzer, which needs Clang" OFF)
set(HONE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
set(HONE_TORCH_DIR "" CACHE PATH "LibTorch 2.11 or later: the folder that holds include/ and lib/")
set(HONE_WHEELS_DIR "" CACHE PATH "The site-packages folder that holds NVIDIA's wheels, if any")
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
include(cmake/BuildTime.cmake)
include(cmake/Embed.cmake)
if(HONE_CUDA)
  # Machine code from Turing to both kinds of Blackwell, and PTX for later cards. Ada runs Ampere's
  # too, but only its own has the instruction that casts to FP8.
  set(CMAKE_CUDA_ARCHITECTURES "75-real;80-real;89-real;90-real;100-real;120"
      CACHE STRING "The GPUs to build for")
  enable_language(CUDA)
endif()
include(cmake/Dependencies.cmake)
if(HONE_TRAINER)
  include(cmake/Torch.cmake)
endif()

file(CONFIGURE OUTPUT settings/hone/build_settings.h CONTENT [[
#pragma once
#define HONE_VERSION "@PROJECT_VERSION@"
#cmakedefine01 HONE_CUDA
]])
include_directories("${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}/settings")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(arch)
add_subdirectory(data)
add_subdirectory(server)
add_subdirectory(worker)
add_subdirectory(client)
if(HONE_TESTS)
  enable_testing()
  if(HONE_CUDA)
    add_subdirectory(tests/standin)
  endif()
  add_subdirectory(tests/unit)
  add_subdirectory(tests/fuzz)
  add_subdirectory(bench)
endif()
include(cmake/Install.cmake)
