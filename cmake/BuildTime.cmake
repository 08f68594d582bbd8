# Ways to make a target quicker to compile.

# hone_unity(TARGET [APART FILE...])
#
# Compiles the target's sources in a few even batches, so that the templates they share are made once
# a batch. Its files must then not give one name to two things, even in anonymous namespaces. Those
# listed after APART, and those with flags of their own, are still compiled alone.
function(hone_unity target)
  cmake_parse_arguments(PARSE_ARGV 1 unity "" "" APART)
  get_target_property(sources ${target} SOURCES)
  get_target_property(folder ${target} SOURCE_DIR)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(file IN LISTS unity_APART)
    list(REMOVE_ITEM sources ${file})
    set_source_files_properties("${folder}/${file}" TARGET_DIRECTORY ${target}
                                PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endforeach()
  list(LENGTH sources count)
  set(largest 14)
  math(EXPR batches "(${count} + ${largest} - 1) / ${largest}")
  math(EXPR size "(${count} + ${batches} - 1) / ${batches}")
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${HONE_UNITY} UNITY_BUILD_BATCH_SIZE ${size})
endfunction()

# hone_light_optimisation(TARGET...)
#
# For code that spends its time in libraries or in waiting. It is not -O0, because the linker may take
# this target's copy of a template for the whole program. Targets that share a precompiled header must
# all have this or all lack it: GCC 12 crashes on a header from another level.
function(hone_light_optimisation)
  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE "$<$<CONFIG:Release>:-O1>")
  endforeach()
endfunction()

# hone_uses_torch(TARGET [APART FILE...])
#
# Both of those, and LibTorch's headers precompiled once for all such targets.
function(hone_uses_torch target)
  if(target STREQUAL hone_ops)
    target_precompile_headers(hone_ops PRIVATE <ATen/ATen.h> <nlohmann/json.hpp> <fmt/format.h>)
  else()
    target_precompile_headers(${target} REUSE_FROM hone_ops)
  endif()
  hone_unity(${target} ${ARGN})
  hone_light_optimisation(${target})
endfunction()
