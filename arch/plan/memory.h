// What a job's tensors take of a device, worked out from the model's shape. It follows what the
// operations of worker/ops keep for the backward pass, and tests/test_memory.py holds it to that.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "arch/modules.h"
#include "arch/plan/generation.h"
#include "arch/plan/images.h"
#include "arch/plan/resident.h"
#include "arch/plan/sharing.h"
#include "hone/v1/job.pb.h"

namespace hone::arch {

// How a step is cut into passes. It changes speed, memory and rounding, never the mathematics.
struct Layout {
  // A longer example is a pass of its own.
  std::int64_t tokens_per_pass;
  // Labelled tokens whose logits exist at one time.
  std::int64_t rows_per_head_chunk;
  // The first so many keep only their input for the backward pass. If any do, so do all of a
  // tower's.
  std::int64_t recomputed_blocks = 0;
  // Those inputs wait in the host's memory.
  bool inputs_on_host = false;
  Sharing sharing;
};

// The size of one pass.
struct PassSize {
  // The encoder's tokens and the decoder's, and the decoder's with a label.
  double source_tokens = 0;
  double tokens = 0;
  double labels = 0;
  // Of a query and a key: within the encoder, within the decoder, and between them.
  double source_pairs = 0;
  double pairs = 0;
  double cross_pairs = 0;
  ImageCounts images;
  // Those that sequences take over from others, and that `tokens` does not count again.
  double shared_tokens = 0;

  void add(std::int64_t source_length, std::int64_t length, std::int64_t labelled,
           double times = 1);
  // A sequence whose first `shared` tokens the pass already has.
  void add_branch(std::int64_t shared, std::int64_t length, std::int64_t labelled);
};

// In bytes, for one rank at its peak.
struct MemoryUse {
  std::int64_t frozen_weights = 0;
  // Their fp32 masters and their copies in the compute dtype.
  std::int64_t trained_weights = 0;
  std::int64_t gradients = 0;
  std::int64_t optimizer = 0;
  // What waits for the backward pass.
  std::int64_t activations = 0;
  // The peak of short-lived tensors: logits, a block's gradients, or the optimizer's temporaries.
  std::int64_t workspace = 0;
  // Not on the device: the recomputed blocks' inputs and the optimizer, where they are on the host.
  std::int64_t on_host = 0;

  std::int64_t resident() const { return frozen_weights + trained_weights + gradients + optimizer; }
  std::int64_t total() const { return resident() + activations + workspace; }
};

class MemoryModel {
 public:
  // The spec has been resolved. The summary tells of any frozen models beside this one.
  MemoryModel(Architecture model, const v1::JobSpec& spec, const std::optional<LoraConfig>& lora,
              const KernelPlan& plan, int zero_stage = 0, const v1::Summary& summary = {});

  MemoryUse use(const Layout& layout, const PassSize& pass) const;
  // While it generates that much at once. Its cache counts as activations.
  MemoryUse use(const GenerationLimits& load) const;

  const Architecture& architecture() const { return model_; }
  // Without wide LoRA at stage 3, which divides the weights that it writes to.
  const KernelPlan& plan() const { return mode_.plan; }
  int zero_stage() const { return zero_stage_; }
  const Sharing& sharing() const { return sharing_; }
  // What a labelled token takes while its chunk goes through the head.
  double bytes_per_logit_row() const;

 private:
  // What a block's linear layers keep of each of its own tokens, and of each source token.
  struct KeptInputs {
    double per_token = 0;
    double per_source_token = 0;
  };

  void count_inputs(const Module& linear, const std::optional<LoraConfig>& lora);
  LayerMemory of_block(const Stack& stack, std::size_t index, const StackLoad& load) const;
  double temporary_in_head(const Layout& layout, const PassSize& pass) const;

  Sharing sharing_;
  Architecture model_;
  TrainingMode mode_;
  bool trains_;
  bool trains_tower_;
  int zero_stage_;
  Resident resident_;
  bool has_teacher_;
  double frozen_token_bytes_ = 0;
  // Of the text stacks.
  std::map<Role, StackUnits> units_;
  // By Module::unit.
  std::vector<KeptInputs> inputs_;
};

}  // namespace hone::arch
