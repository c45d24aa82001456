#include "csrc/embedding/lookup/batch.h"

#include <ATen/Functions.h>
#include <c10/util/safe_numerics.h>
#include <sparseloom/ops.h>

#include "csrc/core/check.h"
#include "csrc/core/launch.h"
#include "csrc/core/op.h"

namespace sparseloom {
namespace {

/// The op in this feature's error messages.
std::string subject_of(const Feature& feature) {
  return "Embedding: feature \"" + feature.name + "\"";
}

void check_shapes(const std::string& op, const Feature& feature, const Bags& bags) {
  TORCH_CHECK(bags.ids.defined(), op, ": ids are missing");
  TORCH_CHECK(bags.ids.numel() < INT32_MAX, op, ": ids must number fewer than 2^31");
  if (!bags.offsets.defined()) {
    check_index_vector({op, "ids"}, bags.ids.dim() == 1 ? bags.ids : bags.ids.flatten());
    TORCH_CHECK(!bags.weights.defined(), op, ": weights need offsets");
    TORCH_CHECK(feature.max_sequence_length == 0, op,
                ": a sequence feature needs Bags, but got a plain tensor of ids");
    return;
  }
  check_index_vector({op, "ids"}, bags.ids);
  check_index_vector({op, "offsets"}, bags.offsets);
  const int64_t count = bags.offsets.numel() - 1;
  TORCH_CHECK(count < INT32_MAX / std::max<int64_t>(feature.max_sequence_length, 1), op,
              ": the result must have fewer than 2^31 rows");
  uint64_t arranged = 0;
  TORCH_CHECK(bags.shape.empty() || (std::ranges::min(bags.shape) >= 0 &&
                                     !c10::safe_multiplies_u64(bags.shape, &arranged) &&
                                     std::cmp_equal(arranged, count)),
              op, ": shape must hold the ", count, " bags, but is ", at::IntArrayRef(bags.shape));
  if (bags.weights.defined()) {
    TORCH_CHECK(feature.pooled && feature.max_sequence_length == 0, op,
                ": a sequence or unpooled feature takes no weights");
    TORCH_CHECK(bags.weights.is_floating_point() && bags.weights.layout() == at::kStrided &&
                    bags.weights.sizes() == bags.ids.sizes(),
                op, ": weights must be floating with the shape of ids, ", bags.ids.sizes(),
                ", but are ", bags.weights.dtype(), " with shape ", bags.weights.sizes());
  }
}

at::Tensor own_copy(const at::Tensor& tensor, const at::TensorOptions& options) {
  return tensor.to(options, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

}  // namespace

Resolution::Resolution(const Table& table, at::Tensor given, bool may_borrow)
    : ids(std::move(given)), args(resolving(table, ids.numel())) {
  args.ids = indices_of(ids);
  if (may_borrow && ids.dim() == 1 && args.ids.is_64_bit && args.mode == IdMode::Checked &&
      !args.has_padding) {
    rows = ids;
  } else {
    rows = empty_output({ids.numel()}, ids.options().dtype(at::kLong));
    args.rows = rows.mutable_data_ptr<int64_t>();
  }
}

void Resolution::run(std::string_view op) const {
  raise_faults(rows.device(), {op, "ids"}, [&](Fault* fault) {
    ResolveArgs reporting = args;
    reporting.fault = fault;
    launch_on_cpu(reporting);
  });
}

Lookup::Lookup(const Feature& feature, const Table& source, const Bags& bags, RowsNeeded needed,
               Intake& intake)
    : name(feature.name),
      table(feature.table),
      rows_shape(bags.ids.defined() ? bags.ids.sizes() : at::IntArrayRef()) {
  const std::string op = subject_of(feature);
  check_shapes(op, feature, bags);
  const bool is_differentiable =
      bags.weights.defined() && (needs_gradient(bags.weights) || needs_composed(bags.weights));
  const bool is_sequence = feature.max_sequence_length > 0;
  const bool may_borrow = needed == RowsNeeded::AtOnce;
  const Bags plain(bags.ids, bags.offsets, is_differentiable ? at::Tensor() : bags.weights);
  if (source.device().is_cpu()) {
    take_in_on_cpu(op, source, plain, may_borrow, needed == RowsNeeded::Background && !is_sequence);
  } else {
    entries = intake.add(op, source, plain);
  }
  if (source.config().dynamic) {
    entries.ids = bags.ids.to(at::kCPU, at::kLong, /*non_blocking=*/false, /*copy=*/!may_borrow)
                      .contiguous()
                      .view(-1);
  }

  if (bags.offsets.defined()) {
    std::vector<int64_t> shape = bags.shape.empty() ? std::vector{entries.bags()} : bags.shape;
    if (is_differentiable) {
      differentiable.emplace(entries.rows, std::exchange(entries.offsets, {}),
                             own_copy(bags.weights, source.math_options()), std::move(shape));
    } else if (feature.pooled) {
      rows_shape.assign(shape.begin(), shape.end());
    } else {
      entries.offsets.reset();
    }
  }
  if (is_sequence) {
    intake.launch();
    gather_sequences(feature.max_sequence_length);
  }
  rows_shape.push_back(source.config().dim);
}

void Lookup::take_in_on_cpu(const std::string& op, const Table& source, const Bags& bags,
                            bool may_borrow, bool may_wait) {
  if (may_wait && source.config().hashed) {  // Hashing refuses no id.
    entries.rows = pending_hash.emplace(source, own_copy(bags.ids, at::Device(at::kCPU))).rows;
  } else {
    const Resolution resolution(
        source, (bags.ids.is_cpu() ? bags.ids : bags.ids.cpu()).contiguous(), may_borrow);
    resolution.run(op);
    entries.rows = resolution.rows;
  }
  if (bags.offsets.defined()) {
    entries.offsets = own_copy(bags.offsets, entries.rows.options());
    check_offsets({op, "offsets"}, entries.offsets, bags.ids.numel());
  }
  if (bags.weights.defined()) {
    entries.weights = own_copy(bags.weights, source.math_options());
  }
}

/// Turns the bags into a plain `[bags, length]` gather, padded with entries that have no row.
void Lookup::gather_sequences(int64_t length) {
  const int64_t count = entries.rows.numel();
  const at::Tensor offsets = std::exchange(entries.offsets, {}).clamp(0, count).unsqueeze(1);
  const at::Tensor positions = offsets.slice(0, 0, -1) + at::arange(length, offsets.options());
  const at::Tensor picks = at::where(positions < offsets.slice(0, 1), positions, count).view(-1);
  const auto pick = [&](const at::Tensor& values) {
    return at::constant_pad_nd(values, {0, 1}, kNoRow).index_select(0, picks.to(values.device()));
  };
  entries.rows = pick(entries.rows);
  if (entries.ids.defined()) {
    entries.ids = pick(entries.ids);
  }
  rows_shape.push_back(length);
}

at::Tensor Lookup::finish(const at::Tensor& rows, Combiner combiner) const {
  if (!differentiable) {
    return rows;
  }
  const at::Tensor weights = differentiable->weights.masked_fill(entries.rows == kNoRow, 0);
  const Pattern pattern = differentiable->pattern();
  at::Tensor pooled = matmul(CSR(pattern, weights), rows);
  if (combiner != Combiner::Sum) {
    const at::Tensor total =
        matmul(CSR(pattern, combiner == Combiner::Mean ? weights : weights.square()),
               at::ones({rows.size(0), 1}, rows.options()));
    const at::Tensor is_zero = total == 0;
    const at::Tensor safe = total.masked_fill(is_zero, 1);
    pooled = (pooled / (combiner == Combiner::Mean ? safe : safe.sqrt())).masked_fill(is_zero, 0);
  }
  return pooled.unflatten(0, differentiable->shape);
}

void LookupJobs::add(const BagsView& bags, Combiner combiner, const at::Tensor& rows,
                     const at::Tensor& out) {
  by_device_[rows.device()].push_back(
      {bags, combiner, dtype_of(rows), input_of(rows), rows.size(0), rows.size(1), output_of(out)});
}

void LookupJobs::launch() const {
  for (const auto& [device, jobs] : by_device_) {
    sparseloom::launch(device, LookupArgs{jobs});
  }
}

std::vector<at::Tensor> look_up(std::span<const Table> tables, std::span<Lookup> lookups,
                                std::span<const Fetched> fetched) {
  std::vector<at::Tensor> outputs;
  outputs.reserve(lookups.size());
  LookupJobs jobs;
  for (size_t i = 0; i < lookups.size(); ++i) {
    Lookup& lookup = lookups[i];
    const Table& table = tables[lookup.table];
    const at::Tensor& out =
        outputs.emplace_back(empty_output(lookup.rows_shape, table.math_options()));
    if (table.shard()) {
      jobs.add(fetched[i].entries.view(), table.config().combiner, fetched[i].rows, out);
      continue;
    }
    table.find_rows(lookup.entries);
    jobs.add(lookup.entries.view(), table.config().combiner, table.weights(), out);
  }
  jobs.launch();
  return outputs;
}

}  // namespace sparseloom
