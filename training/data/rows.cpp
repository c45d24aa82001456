#include "training/data/rows.h"

#include <algorithm>
#include <numeric>

namespace sparseloom::training {
namespace {

template <typename T>
void append_fixed(std::vector<T>& to, const std::vector<T>& from, int64_t from_rows,
                  std::span<const int32_t> positions, bool is_range) {
  if (from.empty()) {
    return;
  }
  const size_t width = from.size() / from_rows;
  if (is_range) {
    const auto first = from.begin() + positions[0] * width;
    to.insert(to.end(), first, first + positions.size() * width);
    return;
  }
  to.resize(to.size() + positions.size() * width);
  T* out = to.data() + to.size() - positions.size() * width;
  // The positions of a batch are scattered over a shuffle buffer far larger than the cache.
  constexpr size_t kAhead = 24;
  const T* in = from.data();
  for (size_t i = 0; i < positions.size(); ++i) {
    __builtin_prefetch(in + positions[std::min(i + kAhead, positions.size() - 1)] * width);
    if (width == 1) {
      out[i] = in[positions[i]];
    } else {
      std::copy_n(in + positions[i] * width, width, out + i * width);
    }
  }
}

void append_bags(Column& to, const Column& from, std::span<const int32_t> positions) {
  if (to.offsets.empty()) {
    to.offsets.push_back(0);
  }
  for (const int32_t position : positions) {
    const int64_t first = from.offsets[position];
    const int64_t last = from.offsets[position + 1];
    to.ids.insert(to.ids.end(), from.ids.begin() + first, from.ids.begin() + last);
    if (!from.weights.empty()) {
      to.weights.insert(to.weights.end(), from.weights.begin() + first,
                        from.weights.begin() + last);
    }
    to.offsets.push_back(std::ssize(to.ids));
  }
}

}  // namespace

void Rows::append(const Rows& other, std::span<const int32_t> positions) {
  const auto has_gap = [](int32_t position, int32_t next) { return next != position + 1; };
  const bool is_range =
      !positions.empty() && std::ranges::adjacent_find(positions, has_gap) == positions.end();
  const auto add = [&](auto& to, const auto& from) {
    append_fixed(to, from, other.size, positions, is_range);
  };
  features.resize(other.features.size());
  for (size_t i = 0; i < features.size(); ++i) {
    const Column& from = other.features[i];
    if (from.offsets.empty()) {
      add(features[i].ids, from.ids);
    } else {
      append_bags(features[i], from, positions);
    }
    add(features[i].numbers, from.numbers);
    add(features[i].raw_numbers, from.raw_numbers);
    add(features[i].users, from.users);
  }
  copied.resize(other.copied.size());
  for (size_t i = 0; i < copied.size(); ++i) {
    add(copied[i], other.copied[i]);
  }
  add(labels, other.labels);
  add(weights, other.weights);
  add(splits, other.splits);
  add(groups, other.groups);
  add(times, other.times);
  add(lines, other.lines);
  source = other.source;
  size += std::ssize(positions);
}

void Rows::append(const Rows& other) { append(other, positions_between(0, other.size)); }

Rows Rows::select(std::span<const int32_t> positions) const {
  Rows selected;
  selected.append(*this, positions);
  return selected;
}

void Rows::clear() {
  const auto clear_all = [](auto&... vectors) { (vectors.clear(), ...); };
  for (Column& column : features) {
    column.fields(clear_all);
  }
  clear_all(labels, weights, splits, groups, copied, times, lines);
  size = 0;
}

std::vector<int32_t> positions_between(int64_t first, int64_t last) {
  std::vector<int32_t> positions(last - first);
  std::iota(positions.begin(), positions.end(), static_cast<int32_t>(first));
  return positions;
}

}  // namespace sparseloom::training
