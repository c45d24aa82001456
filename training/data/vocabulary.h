// Numbering distinct texts.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "training/io/values/cell.h"

namespace sparseloom::training {

/// Numbers texts from 0 in the order in which they are added.
class Vocabulary {
 public:
  static constexpr int32_t kUnknown = -1;
  static constexpr int64_t kMaxSize = 2'000'000'000;

  int32_t size() const { return static_cast<int32_t>(offsets_.size() - 1); }
  std::string_view operator[](int32_t index) const {
    return std::string_view(text_).substr(offsets_[index], offsets_[index + 1] - offsets_[index]);
  }

  int32_t add(std::string_view text);
  int32_t find(std::string_view text) const;
  /// The same for many texts, and faster, since their cache misses overlap.
  std::vector<int32_t> add_all(std::span<const std::string_view> texts);
  /// For text cells. Only those that are not here yet go through `respell`.
  std::vector<int32_t> add_all(std::span<const Cell> cells,
                               const std::function<std::string_view(std::string_view)>& respell);
  std::vector<int32_t> find_all(std::span<const std::string_view> texts) const;

  void fields(auto& archive) {
    archive(text_, offsets_);
    index_stored_texts();
  }

 private:
  /// The key is a hash. For a short text it is one-to-one, which saves a cache miss.
  struct Slot {
    uint64_t key = 0;
    int32_t index = kUnknown;
    uint32_t length = 0;
  };

  size_t home(uint64_t key) const;
  /// The slot that holds the text, or the free one where it belongs.
  size_t probe(std::string_view text, uint64_t key) const;
  int32_t add(std::string_view text, uint64_t key);
  void place(const Slot& slot);
  void index_stored_texts();
  template <typename Texts, typename Lookup>
  std::vector<int32_t> map(const Texts& texts, const Lookup& lookup) const;

  std::string text_;
  std::vector<int64_t> offsets_ = {0};
  std::vector<Slot> slots_ = std::vector<Slot>(16);  // A power of two, at most half full.
  int32_t indexed_ = 0;
};

}  // namespace sparseloom::training
