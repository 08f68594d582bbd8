# Uses ccache and mold where they are installed, and the sanitizers that are asked for.

set(HONE_CCACHE_DIR "" CACHE PATH "Where ccache keeps its entries, if not in its usual place")
find_program(HONE_CCACHE ccache)
if(HONE_CCACHE)
  # Paths are made relative to the checkout, so that a second checkout hits the same entries.
  set(launcher env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}"
      "CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime")
  if(HONE_CCACHE_DIR)
    list(APPEND launcher "CCACHE_DIR=${HONE_CCACHE_DIR}")
  endif()
  set(CMAKE_CXX_COMPILER_LAUNCHER ${launcher} "${HONE_CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${launcher} "${HONE_CCACHE}")
endif()

find_program(HONE_MOLD mold)
if(HONE_MOLD)
  add_link_options(-fuse-ld=mold)
endif()
add_link_options(LINKER:--as-needed LINKER:--gc-sections)

if(HONE_SANITIZE)
  add_compile_options(-fsanitize=${HONE_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${HONE_SANITIZE})
endif()
if(HONE_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
