#include "csrc/embedding/lookup/intake.h"

#include <ATen/Functions.h>

#include "csrc/core/check.h"
#include "csrc/core/launch.h"
#include "csrc/core/streams.h"

namespace sparseloom {

ResolveArgs resolving(const Table& table, int64_t entries) {
  const TableConfig& config = table.config();
  return {.entries = entries,
          .mode = config.dynamic  ? IdMode::Dynamic
                  : config.hashed ? IdMode::Hashed
                                  : IdMode::Checked,
          .table_rows = config.vocabulary_size,
          .has_padding = config.padding_id.has_value(),
          .padding_id = config.padding_id.value_or(0)};
}

Entries Intake::add(const std::string& op, const Table& table, const Bags& bags) {
  const at::Device device = device_.emplace(table.device());
  const auto keep = [&](const at::Tensor& tensor) {
    const bool stays = !tensor.defined() || tensor.is_cpu();
    const at::Tensor placed = stays ? tensor : tensor.to(device);
    return given_.emplace_back(placed.defined() ? placed.contiguous() : placed);
  };
  const at::TensorOptions numbers = at::device(device).dtype(at::kLong);
  Entries own{.rows = at::empty({bags.ids.numel()}, numbers)};
  IntakeJob job{.ids = resolving(table, bags.ids.numel())};
  job.ids.ids = indices_of(keep(bags.ids));
  job.ids.rows = own.rows.mutable_data_ptr<int64_t>();
  raise_faults(device, {op, "ids"}, [&](Fault* slot) { job.ids.fault = slot; });

  job.given_offsets.offsets = indices_of(keep(bags.offsets));
  if (bags.offsets.defined()) {
    TORCH_CHECK(bags.offsets.numel() > 0, op, ": offsets must start at 0, but is empty");
    own.offsets = at::empty(bags.offsets.sizes(), numbers);
    job.offsets = own.offsets.mutable_data_ptr<int64_t>();
    job.given_offsets.rows = bags.offsets.numel() - 1;
    job.given_offsets.entries = bags.ids.numel();
    raise_faults(device, {op, "offsets"}, [&](Fault* slot) { job.given_offsets.fault = slot; });
  }

  keep(bags.weights.defined() ? bags.weights.to(table.math_options().dtype()) : bags.weights);
  if (bags.weights.defined()) {
    own.weights = at::empty(bags.weights.sizes(), table.math_options());
    job.weights = output_of(own.weights);
    job.weight_dtype = dtype_of(own.weights);
  }
  jobs_.push_back(job);
  return results_.emplace_back(std::move(own));
}

std::vector<const void*> Intake::bring_to_device() {
  const auto room_for = [](const at::Tensor& tensor) {
    const bool is_on_host = tensor.defined() && tensor.is_cpu();
    return is_on_host ? ceil_div(tensor.nbytes(), sizeof(int64_t)) : 0;
  };
  std::vector<const void*> addresses(given_.size());
  std::ranges::transform(given_, addresses.begin(), input_of);
  int64_t words = 0;
  for (const at::Tensor& tensor : given_) {
    words += room_for(tensor);
  }
  if (words == 0) {
    return addresses;
  }
  TORCH_CHECK(!is_capturing(*device_), "Embedding: a CUDA graph would replay these ids for ever, ",
              "since they are on the CPU; capture a step whose features are on the GPU");
  const at::Tensor pinned = at::empty({words}, at::dtype(at::kLong).pinned_memory(true));
  const at::Tensor copy = at::empty({words}, at::device(*device_).dtype(at::kLong));
  for (int64_t start = 0, i = 0; i < std::ssize(given_); start += room_for(given_[i++])) {
    if (room_for(given_[i]) > 0) {
      std::memcpy(pinned.mutable_data_ptr<int64_t>() + start, addresses[i], given_[i].nbytes());
      addresses[i] = copy.const_data_ptr<int64_t>() + start;
    }
  }
  given_.push_back(copy.copy_(pinned, /*non_blocking=*/true));
  return addresses;
}

void Intake::launch() {
  if (jobs_.empty()) {
    return;
  }
  const std::vector<const void*> addresses = bring_to_device();
  for (auto next = addresses.begin(); IntakeJob& job : jobs_) {
    job.ids.ids.data = *next++;
    job.given_offsets.offsets.data = *next++;
    job.given_weights = *next++;
  }
  launch_on_gpu(*device_, IntakeArgs{jobs_});
  *this = {};
}

}  // namespace sparseloom
