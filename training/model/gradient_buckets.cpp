#include "training/model/gradient_buckets.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/variable.h>

namespace sparseloom::training {
namespace {

/// Enough to hide a message's latency, and few enough that most models start sending early.
constexpr int64_t kBucketElements = 1 << 18;

}  // namespace

GradientBuckets::GradientBuckets(Ranks ranks, std::vector<at::Tensor> values)
    : ranks_(std::move(ranks)), values_(std::move(values)), is_reached_(values_.size()) {
  int64_t elements = 0;
  for (size_t i = 0; i < values_.size(); ++i) {
    elements += values_[i].numel();
    if (elements >= kBucketElements || i + 1 == values_.size()) {
      add_bucket(stand_ins_.size(), i + 1, std::exchange(elements, 0));
    }
  }
}

void GradientBuckets::add_bucket(size_t first, size_t end, int64_t elements) {
  const size_t bucket = buckets_.size();
  const at::Tensor flat = at::empty({elements}, values_[first].options());
  buckets_.push_back({flat, end - first});
  int64_t offset = 0;
  for (size_t i = first; i < end; offset += values_[i++].numel()) {
    gradients_.push_back(flat.narrow(0, offset, values_[i].numel()).view(values_[i].sizes()));
    stand_ins_.push_back(values_[i].detach().requires_grad_());
    stand_ins_.back().register_hook([this, i, bucket](const at::Tensor& gradient) {
      if (gradient.defined()) {
        at::div_out(gradients_[i], gradient, ranks_.size());
        is_reached_[i] = true;
        --buckets_[bucket].missing;
        send_full_buckets();
      }
    });
  }
}

void GradientBuckets::send_full_buckets() {
  for (; sent_ < buckets_.size() && buckets_[sent_].missing == 0; ++sent_) {
    buckets_[sent_].wait = ranks_.start_sum(buckets_[sent_].flat);
  }
}

void GradientBuckets::send_rest() {
  for (size_t i = 0; i < gradients_.size(); ++i) {
    if (!is_reached_[i]) {
      gradients_[i].zero_();
    }
  }
  for (Bucket& bucket : buckets_) {
    bucket.missing = 0;
  }
  send_full_buckets();
}

void GradientBuckets::finish() {
  for (const Bucket& bucket : buckets_) {
    bucket.wait();
  }
  torch::autograd::backward(values_, gradients_);
}

}  // namespace sparseloom::training
