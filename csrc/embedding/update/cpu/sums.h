// The gradient of each group of entries. The bags' gradients are read in order, and a row's terms
// are added in the order of its entries.
#pragma once

#include "csrc/core/cpu/in_fours.h"
#include "csrc/embedding/lookup/cpu/rows.h"
#include "csrc/embedding/update/update_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

/// What the entries of one source give to their rows. Entries are numbered across all sources.
template <typename M>
struct Terms {
  const M* values;
  const M* weights;
  const int32_t* bag_of;
  int64_t begin = 0;
  int64_t end = 0;

  /// Moves on to `source`, whose entries come next.
  void advance(const GradientSource& source) {
    values = static_cast<const M*>(source.values);
    weights = static_cast<const M*>(source.bags.weights);
    begin = std::exchange(end, end + source.bags.entries);
  }
  const M* gradient(int64_t entry, int64_t dim) const { return values + bag_of[entry] * dim; }
  M weight(int64_t entry) const { return weights == nullptr ? 1 : weights[entry - begin]; }
};

/// Adds the terms of `entries` to the sums of their groups, which start with group `first`.
template <typename M, typename Width>
C10_NOINLINE void add_terms(std::span<const int32_t> entries, const Terms<M> terms,
                            const int32_t* group_of, Width dim, int64_t first, M* sums) {
  constexpr int64_t kLookahead = 4;
  constexpr int64_t kPerLine = kCacheLine / sizeof(M);
  const int64_t count = std::ssize(entries);
  const auto sum_of = [&](int64_t i) {
    return sums + (group_of[entries[std::min(i, count - 1)]] - first) * dim;
  };
  M* next = count > 0 ? sum_of(0) : nullptr;
  for (int64_t i = 0; i < count; ++i) {
    M* sum = std::exchange(next, sum_of(i + 1));
    if (dim * sizeof(M) > kCacheLine) {
      prefetch(sum_of(i + kLookahead), dim);
    }
    const M* gradient = terms.gradient(entries[i], dim);
    // Groups that were found ahead did not request these. The second line is for the singles.
    prefetch_ahead(gradient);
    prefetch_ahead(gradient + kPerLine);
    add_row(gradient, terms.weight(entries[i]), dim, sum);
  }
}

/// Writes the sums of the groups from `first` up to `last`, after one scan of the repeats.
template <typename M, typename Width>
C10_NOINLINE void sum_groups(const TableGradient& gradient, const Groups& groups, Width dim,
                             int64_t first, int64_t last, M* sums) {
  constexpr int64_t kEntriesPerScan = 512;
  std::fill_n(sums, (last - first) * dim, 0);
  const int32_t* group_of = groups.group_of.get();
  const int32_t* end = groups.repeats.get();
  Terms<M> terms{.bag_of = groups.bag_of.get()};
  for (const GradientSource& source : gradient.sources) {
    terms.advance(source);
    const int32_t* begin = end;
    end = std::lower_bound<const int32_t*>(begin, &groups.repeats[groups.repeat_count], terms.end);
    if (last - first == groups.repeated) {
      add_terms({begin, end}, terms, group_of, dim, first, sums);
      continue;
    }
    while (begin < end) {
      std::array<int32_t, kEntriesPerScan> picks;
      const int64_t scanned = std::min(end - begin, kEntriesPerScan);
      size_t count = 0;
      for_each_value(begin, 0, scanned, [&](int64_t /*i*/, int32_t entry) {
        picks[count] = entry;
        count +=
            static_cast<uint64_t>(group_of[entry] - first) < static_cast<uint64_t>(last - first);
      });
      add_terms({picks.data(), count}, terms, group_of, dim, first, sums);
      begin += scanned;
    }
  }
}

/// Points `sums` at the gradients of `count` groups that have one entry each. They are read where
/// they lie, unless a weight puts them into `buffer`.
template <typename M>
C10_NOINLINE void find_single_terms(const TableGradient& gradient, const Groups& groups,
                                    int64_t first, int64_t count, M* buffer, const M** sums) {
  const int64_t dim = gradient.dim;
  if (!groups.singles) {
    const M* sum = static_cast<const M*>(gradient.sources[0].values) + first * dim;
    std::generate_n(sums, count, [&] { return std::exchange(sum, sum + dim); });
    return;
  }
  const int32_t* entries = groups.singles.get() + (first - groups.repeated);
  Terms<M> terms{.bag_of = groups.bag_of.get()};
  for (int64_t i = 0; const GradientSource& source : gradient.sources) {
    terms.advance(source);
    const int64_t begin = i;
    const int64_t end = std::lower_bound(entries + begin, entries + count, terms.end) - entries;
    for (; i < end; ++i) {
      sums[i] = terms.gradient(entries[i], dim);
    }
    for (int64_t j = begin; terms.weights != nullptr && j < i; ++j) {
      const M weight = terms.weight(entries[j]);
      std::transform(sums[j], sums[j] + dim, buffer + j * dim, [=](M x) { return weight * x; });
      sums[j] = buffer + j * dim;
    }
  }
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
