#include "training/data/vocabulary.h"

#include <cstring>
#include <ranges>

#include "training/config/error.h"
#include "training/io/storage/hash.h"

namespace sparseloom::training {
namespace {

constexpr size_t kKeyBytes = sizeof(uint64_t);

inline uint64_t key_of(std::string_view text) {
  uint64_t key = 0;
  if (text.size() > kKeyBytes) {
    key = hash_bytes(text);
  } else if (text.size() == kKeyBytes) {
    std::memcpy(&key, text.data(), kKeyBytes);
  } else {
    for (const unsigned char c : text) {
      key = key << 8 | c;
    }
  }
  return mix_bits(key);
}

}  // namespace

size_t Vocabulary::home(uint64_t key) const { return key & (slots_.size() - 1); }

size_t Vocabulary::probe(std::string_view text, uint64_t key) const {
  for (size_t at = home(key);; at = (at + 1) & (slots_.size() - 1)) {
    const Slot& slot = slots_[at];
    if (slot.index == kUnknown || (slot.key == key && slot.length == text.size() &&
                                   (text.size() <= kKeyBytes || (*this)[slot.index] == text))) {
      return at;
    }
  }
}

void Vocabulary::place(const Slot& slot) {
  const auto put = [&](Slot entry) {
    size_t at = home(entry.key);
    for (; slots_[at].index != kUnknown; at = (at + 1) & (slots_.size() - 1)) {
      if (entry.index < slots_[at].index) {  // The earlier text is likely the more frequent.
        std::swap(entry, slots_[at]);
      }
    }
    slots_[at] = entry;
  };
  if (2 * static_cast<size_t>(++indexed_) > slots_.size()) {
    for (const Slot& old : std::exchange(slots_, std::vector<Slot>(2 * slots_.size()))) {
      if (old.index != kUnknown) {
        put(old);
      }
    }
  }
  put(slot);
}

void Vocabulary::index_stored_texts() {
  while (indexed_ < size()) {
    const std::string_view text = (*this)[indexed_];
    place({key_of(text), indexed_, static_cast<uint32_t>(text.size())});
  }
}

int32_t Vocabulary::add(std::string_view text, uint64_t key) {
  if (const int32_t index = slots_[probe(text, key)].index; index != kUnknown) {
    return index;
  }
  if (size() == kMaxSize) {
    throw UserError("a table has more than ", kMaxSize, " distinct ids; give it hash_buckets");
  }
  place({key, size(), static_cast<uint32_t>(text.size())});
  offsets_.push_back(std::ssize(text_.append(text)));
  return size() - 1;
}

int32_t Vocabulary::add(std::string_view text) { return add(text, key_of(text)); }

int32_t Vocabulary::find(std::string_view text) const {
  return slots_[probe(text, key_of(text))].index;
}

template <typename Texts, typename Lookup>
std::vector<int32_t> Vocabulary::map(const Texts& texts, const Lookup& lookup) const {
  constexpr size_t kAhead = 16;
  std::vector<uint64_t> keys(texts.size() + kAhead);
  for (size_t i = 0; i < texts.size(); ++i) {
    keys[i] = key_of(texts[i]);
  }
  std::vector<int32_t> indices(texts.size());
  for (size_t i = 0; i < texts.size(); ++i) {
    __builtin_prefetch(&slots_[home(keys[i + kAhead])]);
    const Slot& first = slots_[home(keys[i])];
    const bool is_there = (first.key == keys[i]) & (first.length == texts[i].size()) &
                          (first.length <= kKeyBytes) & (first.index != kUnknown);
    indices[i] = is_there ? first.index : lookup(texts[i], keys[i]);
  }
  return indices;
}

std::vector<int32_t> Vocabulary::add_all(std::span<const std::string_view> texts) {
  return map(texts, [&](std::string_view text, uint64_t key) { return add(text, key); });
}

std::vector<int32_t> Vocabulary::add_all(
    std::span<const Cell> cells, const std::function<std::string_view(std::string_view)>& respell) {
  const auto texts = std::views::transform(cells, [](const Cell& cell) { return cell.text(); });
  return map(texts, [&](std::string_view text, uint64_t key) {
    const int32_t index = slots_[probe(text, key)].index;
    return index != kUnknown ? index : add(respell(text));
  });
}

std::vector<int32_t> Vocabulary::find_all(std::span<const std::string_view> texts) const {
  return map(texts,
             [&](std::string_view text, uint64_t key) { return slots_[probe(text, key)].index; });
}

}  // namespace sparseloom::training
