#pragma once

#include "training/model/ranks.h"

namespace sparseloom::training {

/// Averages the gradients of some tensors over the ranks, for one backward pass. They travel in
/// buckets, each as soon as it and those before it are full, while backward goes on.
class GradientBuckets {
 public:
  /// `values` require gradients, and are in the order in which backward will probably reach them.
  GradientBuckets(Ranks ranks, std::vector<at::Tensor> values);
  GradientBuckets(const GradientBuckets&) = delete;
  GradientBuckets& operator=(const GradientBuckets&) = delete;

  /// To compute with in place of the values. Backward must not reach them once this is destroyed.
  const std::vector<at::Tensor>& stand_ins() const { return stand_ins_; }
  /// Follows backward. Collective.
  void send_rest();
  /// Follows `send_rest`. Waits for the averages, and carries backward on into the values.
  void finish();

 private:
  struct Bucket {
    at::Tensor flat;
    size_t missing = 0;
    std::function<void()> wait;
  };

  void add_bucket(size_t first, size_t end, int64_t elements);
  void send_full_buckets();

  Ranks ranks_;
  std::vector<at::Tensor> values_;
  std::vector<at::Tensor> stand_ins_;
  std::vector<at::Tensor> gradients_;  // views of the buckets
  std::vector<bool> is_reached_;       // by backward
  std::vector<Bucket> buckets_;
  size_t sent_ = 0;
};

}  // namespace sparseloom::training
