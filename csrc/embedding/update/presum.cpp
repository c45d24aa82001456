#include "csrc/embedding/update/presum.h"

#include <ATen/Functions.h>

#include "csrc/core/launch.h"

namespace sparseloom {
namespace {

int64_t row_limit(const Table& table) {
  return table.config().dynamic ? table.rows() : table.config().vocabulary_size;  // Not a shard's.
}

}  // namespace

bool Presums::suits(const Table& table, const Entries& entries) {
  constexpr int64_t kMostElements = int64_t{1} << 19;  // which one thread sums in its cache
  constexpr int64_t kMostRowsPerEntry = 256;           // at which a bit for each row costs little
  const int64_t count = entries.rows.numel();
  return table.device().is_cpu() && !entries.offsets.defined() && !entries.weights.defined() &&
         count <= kMostElements / table.config().dim &&
         row_limit(table) < kMostRowsPerEntry * count && table.is_current(entries);
}

void Presums::add(const Table& table, Entries& entries, at::Tensor& values, double room) {
  const auto& dynamic = table.config().dynamic;
  const auto list = [&] { return empty_output(entries.rows.sizes(), at::kLong); };
  // Sightings count even for a known id, which may lose its row before the update.
  const Entries merged{
      .rows = list(),
      .ids = dynamic ? list() : at::Tensor(),
      .sightings = dynamic && dynamic->admit_after > 1 ? list().zero_() : at::Tensor(),
      .map_version = entries.map_version};
  const at::Tensor sums = empty_output(values.sizes(), values.options());
  const auto numbers = [](const at::Tensor& each) {
    return static_cast<int64_t*>(output_of(each));
  };
  jobs_.push_back({.bags = entries.view(),
                   .table_rows = row_limit(table),
                   .dtype = dtype_of(values),
                   .upstream = input_of(values),
                   .stride = values.stride(0),
                   .dim = values.size(1),
                   .room = room,
                   .rows = numbers(merged.rows),
                   .sums = output_of(sums),
                   .entry_ids = static_cast<const int64_t*>(input_of(entries.ids)),
                   .ids = numbers(merged.ids),
                   .sightings = numbers(merged.sightings)});
  results_.push_back({merged, sums, &entries, &values});
}

bool Presums::launch() {
  if (jobs_.empty()) {
    return false;
  }
  bool has_overflowed = false;
  launch_on_cpu(PresumArgs{jobs_, &has_overflowed});
  for (size_t i = 0; i < jobs_.size(); ++i) {
    auto& [entries, sums, given_entries, given_values] = results_[i];
    // Not `narrow`, whose views would be a noticeable part of a small step.
    sums.unsafeGetTensorImpl()->set_sizes_contiguous({jobs_[i].count, jobs_[i].dim});
    for (const at::Tensor* list : {&entries.rows, &entries.ids, &entries.sightings}) {
      if (list->defined()) {
        list->unsafeGetTensorImpl()->set_sizes_contiguous({jobs_[i].count});
      }
    }
    *given_entries = std::move(entries);
    *given_values = std::move(sums);
  }
  return has_overflowed;
}

}  // namespace sparseloom
