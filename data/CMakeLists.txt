find_program(HONE_CARGO cargo REQUIRED)

# The target folder may be shared between checkouts, so each builds our own crate anew and keeps
# its own copy of the library.
set(in_target_dir --locked --target-dir "${HONE_CARGO_TARGET_DIR}")
set(bridge "${CMAKE_CURRENT_BINARY_DIR}/libhone_bridge.a")
file(GLOB bridge_sources CONFIGURE_DEPENDS bridge/src/*.rs bridge/Cargo.*)
add_custom_command(
  OUTPUT "${bridge}"
  COMMAND "${HONE_CARGO}" clean --quiet --release --package hone-bridge ${in_target_dir}
  COMMAND "${HONE_CARGO}" build --quiet --release ${in_target_dir}
  COMMAND "${CMAKE_COMMAND}" -E copy "${HONE_CARGO_TARGET_DIR}/release/libhone_bridge.a" "${bridge}"
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/bridge"
  DEPENDS ${bridge_sources}
  COMMENT "Building the Rust bridge")
add_custom_target(hone_bridge DEPENDS "${bridge}")

add_library(hone_data STATIC
  chat_format.cpp chat_template.cpp conversation.cpp encoder.cpp lines.cpp prepare.cpp
  text_files.cpp token_file.cpp tokenizer.cpp tokenizer_files.cpp)
add_dependencies(hone_data hone_bridge)
target_link_libraries(hone_data PUBLIC hone_shapes
                      PRIVATE "$<BUILD_INTERFACE:${bridge}>"
                              "$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/lib/hone/libhone_bridge.a>"
                              Threads::Threads ${CMAKE_DL_LIBS})
target_precompile_headers(hone_data REUSE_FROM hone_common)
