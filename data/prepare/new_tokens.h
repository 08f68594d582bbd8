// The tokens that a job adds to its model, and those whose rows it trains beside an adapter. The
// preparation decides them, and leaves that for every attempt.
#pragma once

#include <optional>
#include <span>

#include "arch/architecture.h"
#include "common/tasks/task.h"

namespace hone::data {

// The folder with the tokenizer of a task's model, with any tokens that the job adds. An adapter
// that was saved with one was trained with it.
fs::path text_folder_of(const Task& task);

// Acts on `added_tokens`, `additional_special_tokens` and `trainable_token_indices`.
void settle_new_tokens(const Task& task, Reporter& reporter);

// Also has the rows trained of those tokens that a chat template has written into the training
// examples, and of `end_tokens`, but for the ones that begin and end any text of the base.
void learn_template_tokens(const Task& task, const arch::Architecture& model,
                           std::span<const std::int32_t> end_tokens, Reporter& reporter);

// Nothing if there are none, or the task is that of another model than the trained one.
std::optional<arch::NewTokens> read_new_tokens(const Task& task);

}  // namespace hone::data
