# Writes FILE.inc: the bytes of FILE as the elements of a C array.
file(READ "${FILE}" hex HEX)
string(REGEX REPLACE "(..)" "0x\\1," elements "${hex}")
file(WRITE "${FILE}.inc" "${elements}\n")
