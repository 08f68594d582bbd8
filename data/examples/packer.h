#pragma once

#include <functional>

#include "data/examples/token_file.h"

namespace hone::data {

// Fills examples of one length.
class Packer {
 public:
  // Takes each example with the place of its first row.
  using Sink = std::function<void(std::int64_t place, const TokenizedRow&)>;
  // Where whole rows go: in their order, or by TRL's best fit in decreasing length.
  enum class Order { kOfRows, kBestFit };
  // TRL packs so many rows at a time.
  static constexpr int kWindow = 1000;

  Packer(std::size_t length, Order order, Sink sink)
      : length_(length), order_(order), sink_(std::move(sink)) {}

  // Goes in as a sequence of its own, or if it is longer than an example as several.
  void add_whole(std::int64_t place, const TokenizedRow& example);
  // Goes on from what was wrapped before it, and is cut wherever an example is full.
  void add_wrapped(std::int64_t place, std::span<const std::int32_t> ids,
                   std::span<const std::int32_t> labels);
  // Ends the examples that are being filled. Must be called after the last row.
  void flush();

 private:
  struct Bin {
    std::int64_t place = 0;
    TokenizedRow tokens;

    void append(std::int64_t place, std::span<const std::int32_t> ids,
                std::span<const std::int32_t> labels, bool is_new_sequence);
  };

  void close(Bin& bin) const;
  void pack_waiting();

  std::size_t length_;
  Order order_;
  Sink sink_;
  Bin open_;
  bool ends_wrapped_ = false;
  // For the best fit.
  std::vector<Bin> waiting_;
  int waiting_rows_ = 0;
};

}  // namespace hone::data
