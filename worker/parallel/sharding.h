#pragma once

#include <map>

#include "worker/model/layers/block_runner.h"
#include "worker/parallel/ranks.h"

namespace hone::parallel {

// Data parallelism and ZeRO. As a pass goes through the model, it gathers the weights that are
// divided one unit ahead, and sums the gradients one unit behind, while the device works on.
//
// Every rank takes part in the exchange of every unit, in one order. What its own pass skips, for
// lack of an image or of any row, it goes through when it reaches the next unit or the pass's end.
// Its arguments must outlive it.
class Sharding final : public models::BlockHooks {
 public:
  // Ranks make the same number of passes with gradients, and may differ in the others.
  enum class Pass { kWithoutGradients, kBeforeTheLast, kLast };

  Sharding(const Ranks& ranks, const models::Parameters& parameters)
      : ranks_(ranks), parameters_(parameters) {}

  const Ranks& ranks() const { return ranks_; }

  void begin_pass(Pass pass);
  void end_pass();
  // After a rank's last pass without gradients: lends its weights to those of the others.
  void serve_the_others();
  // Forgets a step that has failed on a rank that is alone.
  void drop_gradients();

  // Of all ranks' gradients after the last pass, as a scalar that is the same on each.
  Tensor sum_of_squares() const;
  // To be called once this rank's shares of the weights have changed.
  void spread_weights() const;

  void before_forward(std::size_t unit) override { go_to(unit); }
  void before_backward(std::size_t unit) override { go_to(2 * unit_count() - 1 - unit); }

 private:
  // A pass visits each unit on its way up, and with gradients again on its way down. It is in the
  // root from the first visit to the last.
  std::size_t unit_count() const { return parameters_.units().size(); }
  std::size_t unit_at(std::size_t visit) const {
    return std::min(visit, 2 * unit_count() - 1 - visit);
  }
  bool makes(std::size_t visit) const;
  std::size_t next_after(std::size_t visit) const;
  void open(Pass pass);
  void go_to(std::size_t visit);
  void enter(std::size_t visit);
  void leave(std::size_t visit);

  void begin_gathering(std::size_t unit);
  void release_weights(std::size_t unit);
  void begin_summing(std::size_t unit);
  void finish_summing();

  const Ranks& ranks_;
  const models::Parameters& parameters_;
  Pass pass_ = Pass::kWithoutGradients;

  // Unset between passes.
  std::optional<std::size_t> visit_;
  // The units whose weights are here or on their way.
  std::map<std::size_t, std::vector<Wait>> gathered_;
  Wait summing_;
};

}  // namespace hone::parallel
