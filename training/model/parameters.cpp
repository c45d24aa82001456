#include "training/model/parameters.h"

#include <ATen/ATen.h>

#include "training/config/error.h"

namespace sparseloom::training {

Parameter Parameters::add(const std::string& name, const at::Tensor& initial) {
  const auto [entry, is_new] =
      values_.emplace(name, std::make_shared<at::Tensor>(initial.to(device_)));
  if (!is_new) {
    throw UserError("model: two layers have a parameter called ", quote(name), "; rename one");
  }
  names_.push_back(name);
  count_ += initial.numel();
  return entry->second;
}

at::Tensor Parameters::add_buffer(const std::string& name, const at::Tensor& initial) {
  return buffers_[name] = initial.to(device_);
}

void Parameters::finish(const optim::Optimizer& optimizer) {
  if (are_for_checking_) {
    return;
  }
  FeatureConfigs features;
  for (const auto& [name, value] : values_) {
    const at::Tensor rows = at::atleast_2d(*value).cpu();
    features.emplace_back(
        name,
        FeatureConfig{std::make_shared<TableConfig>(TableConfig{.vocabulary_size = rows.size(0),
                                                                .dim = rows.size(1),
                                                                .name = name,
                                                                .pretrained = rows})});
    every_row_.emplace(name, at::arange(rows.size(0), at::device(device_).dtype(at::kLong)));
  }
  if (!features.empty()) {
    embedding_ = Embedding(features, optimizer);
    embedding_->to(device_);
  }
}

void Parameters::refresh() {
  if (!embedding_) {
    return;
  }
  const NamedTensors looked_up = embedding_->forward(every_row_);
  std::vector<at::Tensor> last_first;
  for (auto name = names_.rbegin(); name != names_.rend(); ++name) {
    last_first.push_back(looked_up.at(*name));
  }
  if (ranks_.size() > 1 && at::GradMode::is_enabled()) {
    buckets_ = std::make_unique<GradientBuckets>(ranks_, last_first);
    last_first = buckets_->stand_ins();
  }
  auto rows = last_first.rbegin();
  for (const std::string& name : names_) {
    at::Tensor& value = *values_.at(name);
    value = value.dim() == 1 ? rows->view(-1) : *rows;
    ++rows;
  }
}

void Parameters::send_gradients() {
  if (buckets_) {
    buckets_->send_rest();
  }
}

void Parameters::receive_gradients() {
  if (const std::unique_ptr<GradientBuckets> buckets = std::move(buckets_)) {
    buckets->finish();
  }
}

}  // namespace sparseloom::training
