#pragma once

#include <functional>

#include "data/examples/token_file.h"

namespace hone::data {

// Fills examples of one length, in the order of the rows.
class Packer {
 public:
  // Takes each example with the place of its first row.
  using Sink = std::function<void(std::int64_t place, const TokenizedRow&)>;

  Packer(std::size_t length, Sink sink) : length_(length), sink_(std::move(sink)) {}

  // Goes in as a sequence of its own, and must not be longer than an example.
  void add_whole(std::int64_t place, const TokenizedRow& example);
  // Goes on from the text before it, and is cut wherever an example is full.
  void add_text(std::int64_t place, std::span<const std::int32_t> ids);
  // Ends the example that is being filled. Must be called after the last row.
  void flush();

 private:
  void append(std::int64_t place, std::span<const std::int32_t> ids,
              std::span<const std::int32_t> labels, bool is_text);

  std::size_t length_;
  Sink sink_;
  TokenizedRow open_;
  std::int64_t place_ = 0;
  bool ends_in_text_ = false;
};

}  // namespace hone::data
