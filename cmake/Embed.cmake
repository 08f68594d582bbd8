# hone_embed(FILE)
#
# Adds the rule for NAME.inc in the build folder: the bytes of FILE as the elements of a C array.
# Run as a script, this file does that for -DFILE.
if(CMAKE_SCRIPT_MODE_FILE)
  file(READ "${FILE}" hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," elements "${hex}")
  cmake_path(GET FILE FILENAME name)
  file(WRITE "${name}.inc" "${elements}\n")
endif()

function(hone_embed file)
  cmake_path(ABSOLUTE_PATH file)
  cmake_path(GET file FILENAME name)
  add_custom_command(
    OUTPUT ${name}.inc
    COMMAND "${CMAKE_COMMAND}" "-DFILE=${file}" -P "${CMAKE_CURRENT_FUNCTION_LIST_FILE}"
    DEPENDS "${file}")
endfunction()
