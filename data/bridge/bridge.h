// The C interface of the Rust libraries that Hone uses for text.
//
// A call that can fail returns false or null and leaves its message in `out`; otherwise `out` holds
// its result, if it has one. Handles may be shared between threads, except for HoneLines.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

// Bytes that the caller lends for the length of a call.
struct HoneSlice {
  const void* data;
  std::size_t size;
};

// Bytes that the bridge hands over. Start from all zeros, and release with hone_buffer_free.
struct HoneBuffer {
  char* data;
  std::size_t size;
};
void hone_buffer_free(HoneBuffer* buffer);

struct HoneTokenizer;
HoneTokenizer* hone_tokenizer_new(HoneSlice tokenizer_json, HoneBuffer* out);
void hone_tokenizer_free(HoneTokenizer* tokenizer);
// Three uint32 a token: its id, and the bytes of `text` where it begins and ends.
bool hone_tokenizer_encode(const HoneTokenizer* tokenizer, HoneSlice text, bool add_special_tokens,
                           HoneBuffer* out);
// `ids` holds uint32 values. Special tokens are left out.
bool hone_tokenizer_decode(const HoneTokenizer* tokenizer, HoneSlice ids, HoneBuffer* out);

struct HoneTemplate;
// `now` is what strftime_now sees, in seconds since 1970.
HoneTemplate* hone_template_new(HoneSlice source, std::int64_t now, HoneBuffer* out);
void hone_template_free(HoneTemplate* chat_template);
bool hone_template_render(const HoneTemplate* chat_template, HoneSlice variables_json,
                          HoneBuffer* out);

// A text file, decoded as its byte-order mark says and passed through if it has none.
struct HoneLines;
HoneLines* hone_lines_open(HoneSlice path, HoneBuffer* out);
void hone_lines_free(HoneLines* lines);
// The next line with its line feed; nothing at the end of the file.
bool hone_lines_next(HoneLines* lines, HoneBuffer* out);
}
