// The C interface of the Rust libraries that Hone uses for text.
//
// A call that can fail returns false or null and leaves its message in `out`; otherwise `out` holds
// its result, if it has one. Handles may be shared between threads.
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
// With `splits_special_tokens`, those in a text are tokenised as any other words.
HoneTokenizer* hone_tokenizer_new(HoneSlice tokenizer_json, bool splits_special_tokens,
                                  HoneBuffer* out);
// -1 for text that is no token.
std::int64_t hone_tokenizer_id(const HoneTokenizer* tokenizer, HoneSlice token);
void hone_tokenizer_free(HoneTokenizer* tokenizer);
// Three uint32 a token: its id, and the bytes of `text` where it begins and ends.
bool hone_tokenizer_encode(const HoneTokenizer* tokenizer, HoneSlice text, bool add_special_tokens,
                           HoneBuffer* out);
// One text or two, with the tokenizer's special tokens, and cut to `max_length` from the longer
// one's end. It gives uint32 values: 1 if they were cut, and then each token's id and type.
bool hone_tokenizer_encode_pair(const HoneTokenizer* tokenizer, HoneSlice first, HoneSlice second,
                                bool has_second, std::size_t max_length, HoneBuffer* out);
// `ids` holds uint32 values.
bool hone_tokenizer_decode(const HoneTokenizer* tokenizer, HoneSlice ids, bool keep_special_tokens,
                           HoneBuffer* out);

struct HoneTemplate;
// Every render sees the variables of a JSON object. `now` is what strftime_now sees, in seconds
// since 1970.
HoneTemplate* hone_template_new(HoneSlice source, HoneSlice variables_json, std::int64_t now,
                                HoneBuffer* out);
void hone_template_free(HoneTemplate* chat_template);

// A JSON object with `messages`, and `variables` that win over the template's.
struct HoneChat;
HoneChat* hone_chat_new(HoneSlice variables_json, HoneBuffer* out);
void hone_chat_free(HoneChat* chat);
// Renders the first `count` messages.
bool hone_template_render(const HoneTemplate* chat_template, const HoneChat* chat,
                          std::size_t count, bool add_generation_prompt, HoneBuffer* out);

// What a file's records are.
enum class HoneFraming : std::uint8_t {
  // Each line, with its line feed.
  kLines,
  // The items of an array, the objects of a file that indents them, or else the lines. Python's NaN
  // comes as null.
  kJson,
  // A row as the file has it, and then each of its cells after a NUL.
  kTable,
  // For these two, a row as a JSON object without nulls, with its number for a line.
  kParquet,
  kArrow,
};

struct HoneSource {
  HoneSlice path;
  // For text without a byte-order mark.
  HoneSlice encoding;
  // For a table: whether the spaces after a separator belong to it.
  bool skips_spaces;
  HoneFraming framing;
  char separator;
};

// Unpacks gzip. Calls `visit` with each record and the line where it begins, until that returns
// false. Text comes as UTF-8 with line feeds, and with the byte 0xff in place of NUL and of what
// does not decode.
bool hone_read(const HoneSource* source,
               bool (*visit)(void* context, std::size_t line, HoneSlice record), void* context,
               HoneBuffer* out);
}
