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
file(GLOB_RECURSE deciding_sources RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS *.cpp *.h
     bridge/src/*.rs bridge/Cargo.lock ../arch/families/*)
list(APPEND deciding_sources common/base/text.cpp common/formats/data_format.cpp common/spec/data_parts.cpp
     common/spec/methods.cpp common/spec/sources.cpp proto/hone/v1/job_spec.proto)
list(TRANSFORM deciding_sources PREPEND "${PROJECT_SOURCE_DIR}/" OUTPUT_VARIABLE deciding_paths)
set(hashes "${CMAKE_CURRENT_BINARY_DIR}/source_hashes")
add_custom_command(
  OUTPUT source_hashes.inc
  COMMAND "${CMAKE_COMMAND}" -E sha256sum ${deciding_sources} > "${hashes}"
  COMMAND "${CMAKE_COMMAND}" "-DFILE=${hashes}" -P cmake/Embed.cmake
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  DEPENDS ${deciding_paths})
set_source_files_properties(prepare/token_cache.cpp PROPERTIES INCLUDE_DIRECTORIES "${CMAKE_CURRENT_BINARY_DIR}")

add_library(hone_data STATIC
  files/records.cpp files/row_file.cpp files/table.cpp
  rows/conversation.cpp rows/image_references.cpp rows/pair_rows.cpp rows/row_form.cpp
  rows/labels.cpp rows/preference_rows.cpp rows/shape_advice.cpp rows/shapes.cpp
  tokenizers/added_tokens.cpp
  tokenizers/any_tokenizer.cpp tokenizers/marian_tokenizer.cpp tokenizers/sentencepiece_model.cpp
  tokenizers/tokenizer.cpp tokenizers/tokenizer_files.cpp tokenizers/unigram_files.cpp
  chat/answer_start.cpp chat/built_in_templates.cpp chat/chat_format.cpp chat/chat_template.cpp
  chat/answer_parts.cpp chat/text_files.cpp chat/tool_calls.cpp
  examples/packer.cpp examples/pair_format.cpp examples/row_tokenizer.cpp examples/sampler.cpp
  examples/method_rows.cpp examples/prefix_tree.cpp examples/step_split.cpp examples/token_file.cpp
  examples/image_tokens.cpp
  images/decode.cpp images/fitted_tilers.cpp prepare/job_images.cpp images/loader.cpp images/pack.cpp images/processor.cpp
  images/resample.cpp images/square_tilers.cpp
  generation/decoding.cpp generation/scores.cpp generation/stop_strings.cpp
  rewards/graders.cpp rewards/json_schema.cpp rewards/text_template.cpp
  prepare/cambrian_description.cpp prepare/forecast.cpp prepare/frozen_models.cpp prepare/model_keys.cpp prepare/new_llava.cpp
  prepare/job_model.cpp prepare/part_writer.cpp prepare/pinned_inputs.cpp prepare/prepare.cpp prepare/report.cpp
  prepare/findings.cpp prepare/mixture.cpp prepare/new_tokens.cpp prepare/part_reader.cpp prepare/shown_examples.cpp
  prepare/steps.cpp prepare/stored_model.cpp prepare/token_cache.cpp prepare/tokenisation.cpp
  source_hashes.inc)
add_dependencies(hone_data hone_bridge)
target_include_directories(hone_data SYSTEM PRIVATE "${HONE_VALIJSON_INCLUDE_DIR}")
target_link_libraries(hone_data PUBLIC hone_arch
                      PRIVATE "$<BUILD_INTERFACE:${bridge}>"
                              "$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/lib/hone/libhone_bridge.a>"
                              PkgConfig::images PkgConfig::muparser Threads::Threads ${CMAKE_DL_LIBS})
target_precompile_headers(hone_data REUSE_FROM hone_common)
hone_unity(hone_data APART rewards/graders.cpp rewards/json_schema.cpp)

add_library(hone_sentencepiece MODULE tokenizers/sentencepiece_module.cpp)
target_link_libraries(hone_sentencepiece PRIVATE PkgConfig::sentencepiece)
set_target_properties(hone_sentencepiece PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/hone/sentencepiece")
add_dependencies(hone_data hone_sentencepiece)

add_library(hone_staging STATIC staging/models.cpp staging/preparation.cpp)
target_link_libraries(hone_staging PUBLIC hone_data hone_hub)
target_precompile_headers(hone_staging REUSE_FROM hone_common)
hone_unity(hone_staging)
