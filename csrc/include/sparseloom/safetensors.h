// The header of a safetensors file. Mapped tables and the trainer's files both have one.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>
#include <sparseloom/detail/macros.h>

#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace SPARSELOOM_API sparseloom {

struct SafetensorsHeader {
  /// Of the number that opens the file, which is the length of the text that follows it.
  static constexpr int64_t kLengthBytes = 8;

  struct Malformed : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  struct Entry {
    c10::ScalarType dtype;
    std::vector<int64_t> shape;
    int64_t begin;  ///< in bytes, from the header's end
    int64_t end;

    friend bool operator==(const Entry&, const Entry&) = default;
  };

  std::map<std::string, std::string> metadata;
  std::map<std::string, Entry> entries;
  int64_t data_bytes = 0;

  /// Throws Malformed unless every tensor is whole, aligned, and within the `data_bytes` that
  /// follow.
  static SafetensorsHeader parse(std::string_view text, int64_t data_bytes);

  /// Places a tensor after those so far.
  void add(const std::string& name, c10::ScalarType dtype, c10::IntArrayRef shape);
  /// Padded with spaces to a multiple of eight bytes, and to `least_bytes`. The metadata comes
  /// first, in the order of its keys but for `first_key`.
  std::string text(int64_t least_bytes = 0, const std::string& first_key = "") const;

  friend bool operator==(const SafetensorsHeader&, const SafetensorsHeader&) = default;
};

}  // namespace SPARSELOOM_API sparseloom
