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

# The token cache is keyed by the code that makes tokens.
file(GLOB deciding_sources RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS *.cpp *.h bridge/src/*.rs
     bridge/Cargo.lock ../common/data_format.cpp ../common/spec/data_parts.cpp ../common/text.cpp
     ../proto/hone/v1/job_spec.proto)
list(TRANSFORM deciding_sources PREPEND "${PROJECT_SOURCE_DIR}/" OUTPUT_VARIABLE deciding_paths)
set(hashes "${CMAKE_CURRENT_BINARY_DIR}/source_hashes")
add_custom_command(
  OUTPUT source_hashes.inc
  COMMAND "${CMAKE_COMMAND}" -E sha256sum ${deciding_sources} > "${hashes}"
  COMMAND "${CMAKE_COMMAND}" "-DFILE=${hashes}" -P cmake/Embed.cmake
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  DEPENDS ${deciding_paths})
set_source_files_properties(token_cache.cpp PROPERTIES INCLUDE_DIRECTORIES "${CMAKE_CURRENT_BINARY_DIR}")

add_library(hone_data STATIC
  answer_start.cpp built_in_templates.cpp chat_format.cpp chat_template.cpp conversation.cpp decoding.cpp encoder.cpp
  forecast.cpp marian_tokenizer.cpp model_keys.cpp packer.cpp pair_format.cpp pair_rows.cpp
  part_writer.cpp piece_model.cpp pinned_inputs.cpp prepare.cpp records.cpp report.cpp row_file.cpp row_form.cpp
  sampler.cpp scores.cpp shape_advice.cpp speller.cpp steps.cpp table.cpp text_files.cpp token_cache.cpp
  token_file.cpp tokenisation.cpp tokenizer.cpp tokenizer_files.cpp unigram_files.cpp source_hashes.inc
  images/decode.cpp images/new_llava.cpp images/pack.cpp images/placer.cpp images/processor.cpp
  images/references.cpp images/resample.cpp)
add_dependencies(hone_data hone_bridge)
target_link_libraries(hone_data PUBLIC hone_shapes
                      PRIVATE "$<BUILD_INTERFACE:${bridge}>"
                              "$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/lib/hone/libhone_bridge.a>"
                              PkgConfig::images Threads::Threads ${CMAKE_DL_LIBS})
target_precompile_headers(hone_data REUSE_FROM hone_common)
# SentencePiece's header declares an absl::string_view of its own.
hone_unity(hone_data APART piece_model.cpp)

add_library(hone_staging STATIC staging/models.cpp staging/preparation.cpp)
target_link_libraries(hone_staging PUBLIC hone_data hone_hub)
target_precompile_headers(hone_staging REUSE_FROM hone_common)
hone_unity(hone_staging)
