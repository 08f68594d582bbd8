add_library(hone_parallel STATIC group.cpp ranks.cpp sharding.cpp tensor_writer.cpp)
target_link_libraries(hone_parallel PUBLIC hone_model)
hone_uses_torch(hone_parallel)


add_library(hone_own_account OBJECT own_account.cpp)
target_link_libraries(hone_own_account PRIVATE hone_common)
target_link_options(hone_own_account INTERFACE LINKER:--export-dynamic-symbol=accept
                    LINKER:--export-dynamic-symbol=accept4)

# c10d's headers need those of Gloo and NCCL, whose code is in LibTorch's own libraries.
set_source_files_properties(ranks.cpp PROPERTIES COMPILE_DEFINITIONS USE_C10D_GLOO)
if(NOT HONE_CUDA)
  return()
endif()
find_path(HONE_NCCL_INCLUDE_DIR nccl.h HINTS "${HONE_TORCH_DIR}/../nvidia/nccl/include" REQUIRED
          DOC "The folder with the nccl.h that LibTorch was built with")
add_library(hone_nccl STATIC nccl.cpp)
target_compile_definitions(hone_nccl PRIVATE USE_C10D_NCCL)
target_include_directories(hone_nccl SYSTEM PRIVATE "${HONE_NCCL_INCLUDE_DIR}"
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(hone_nccl PRIVATE Torch::Torch)
hone_light_optimisation(hone_nccl)
target_link_libraries(hone_device INTERFACE hone_nccl)
