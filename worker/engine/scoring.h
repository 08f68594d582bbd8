// Passes without gradients, for what a loss must know beforehand.
#pragma once

#include "worker/engine/outputs.h"

namespace hone::train {

// Calls `visit` with each of this rank's passes of the examples, which are unpacked. All ranks call
// it together.
void for_each_pass(const Engine& engine, Examples examples, const arch::Layout& layout,
                   const Outputs::Options& options,
                   const std::function<void(Examples pass, Outputs& outputs)>& visit);

// [examples, sides]: the log probability of each sequence's labels, in fp32 and on every rank.
Tensor score(const Engine& engine, Examples examples, const arch::Layout& layout,
             bool without_adapter = false);
// [examples, width]: the same for each labelled token of examples with one side, as Outputs has
// them.
Tensor score_tokens(const Engine& engine, Examples examples, const arch::Layout& layout,
                    std::int64_t width, double temperature, bool without_adapter = false);
// [examples, sides, labels]: what a model that gives scores makes of them. An example with one side
// has zeros for the other.
Tensor classify(const Engine& engine, Examples examples, const arch::Layout& layout);

// The examples' numbers within their step, as int64 on the device.
Tensor indices_of(Examples examples, at::Device device);
// A table of so many columns on the device, by a copy that does not wait.
Tensor send_table(std::span<const float> values, std::int64_t columns, at::Device device);

}  // namespace hone::train
