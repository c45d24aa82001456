#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace sparseloom::training {

/// Lists of items' numbers, one after another.
struct ItemLists {
  std::vector<int64_t> offsets = {0};
  std::vector<int32_t> items;

  int64_t size() const { return std::ssize(offsets) - 1; }
  std::span<const int32_t> operator[](int64_t list) const {
    return std::span(items).subspan(offsets[list], offsets[list + 1] - offsets[list]);
  }

  /// Adds to the list that is not closed yet.
  void extend(std::span<const int32_t> more) {
    items.insert(items.end(), more.begin(), more.end());
  }
  void close() { offsets.push_back(std::ssize(items)); }
  /// Sorts that list and drops its repeats, too.
  void close_as_set() {
    const auto first = items.begin() + offsets.back();
    std::sort(first, items.end());
    items.erase(std::unique(first, items.end()), items.end());
    close();
  }

  void fields(auto& archive) { archive(offsets, items); }
};

}  // namespace sparseloom::training
