#pragma once

#include "worker/engine/outputs.h"

namespace hone::train {

// The loss that spreads a step's tokens over the experts: their number times the sum, over them, of
// the picks a token times the mean probability, with all layers pooled.
//
// It is a product of two means over the whole step, and so no sum over examples. But the picks have
// no gradient, so once they are counted it is one.
class LoadBalancing {
 public:
  // The engine must outlive it.
  LoadBalancing(const Engine& engine, Examples step);

  // Adds a pass's picks to this rank's.
  void count(const Outputs& outputs);
  // All ranks call it, once each of their passes has been counted.
  void finish_counting();

  // After that, one pass's part of the loss, as a scalar of ops::sum_dtype.
  Tensor share_of(const Tensor& router_load) const;
  // And the part of all the passes that this rank has counted, without gradients.
  Tensor own_share() const { return share_of(load_); }

 private:
  const Engine& engine_;
  // The step's tokens, times the layers with experts.
  double routed_ = 0;
  Tensor load_;
  Tensor all_picks_;
};

}  // namespace hone::train
