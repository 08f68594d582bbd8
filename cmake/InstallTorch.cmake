# Run by `cmake --install`. Copies the libraries of LibTorch and NVIDIA that TRAINER loads, and keeps
# their places below SOURCE, since they find each other by relative paths.

file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "${TRAINER}" RESOLVED_DEPENDENCIES_VAR needed
     UNRESOLVED_DEPENDENCIES_VAR of_the_driver CONFLICTING_DEPENDENCIES_PREFIX twice)
foreach(name IN LISTS twice_FILENAMES)
  list(APPEND needed ${twice_${name}})
endforeach()

set(libraries "")
foreach(library IN LISTS needed)
  cmake_path(NORMAL_PATH library)
  cmake_path(IS_PREFIX SOURCE "${library}" is_torchs)
  if(is_torchs AND WITH_CUDA)
    # cuDNN's engines and the run-time compiler are loaded by name, and lie beside those that are linked.
    cmake_path(GET library PARENT_PATH folder)
    file(GLOB library "${folder}/*.so*")
  endif()
  if(is_torchs)
    list(APPEND libraries ${library})
  endif()
endforeach()
list(REMOVE_DUPLICATES libraries)
list(FILTER libraries EXCLUDE REGEX "libtorch_python")

foreach(library IN LISTS libraries)
  cmake_path(GET library PARENT_PATH folder)
  cmake_path(RELATIVE_PATH folder BASE_DIRECTORY "${SOURCE}")
  file(INSTALL "${library}" DESTINATION "${CMAKE_INSTALL_PREFIX}/lib/hone/${folder}" FOLLOW_SYMLINK_CHAIN)
endforeach()
