// Binary storage. A type lists its members once, in `void fields(auto& archive)`, for both
// directions.
#pragma once

#include <bit>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "training/config/error.h"

namespace sparseloom::training {

static_assert(std::endian::native == std::endian::little, "stored numbers are little-endian");

class ArchiveWriter {
 public:
  /// Goes over the values twice, first only to learn how much memory to take.
  template <typename... T>
  static std::string bytes_of(const T&... values) {
    ArchiveWriter writer;
    writer(values...);
    writer.bytes_.emplace().reserve(writer.size_);
    writer(values...);
    return std::move(*writer.bytes_);
  }

  template <typename... T>
  void operator()(const T&... values) {
    (write(values), ...);
  }

  bool has_more() const { return true; }

 private:
  void append(const void* data, size_t size) {
    size_ += size;
    if (bytes_) {
      bytes_->append(static_cast<const char*>(data), size);
    }
  }

  template <typename T>
  void write(const T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      append(&value, sizeof(T));
    } else if constexpr (requires(T mutable_value) { mutable_value.fields(*this); }) {
      const_cast<T&>(value).fields(*this);
    } else {
      write(static_cast<uint64_t>(value.size()));
      if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
        append(value.data(), value.size() * sizeof(value[0]));
      } else {
        for (const auto& element : value) {
          write(element);
        }
      }
    }
  }

  size_t size_ = 0;
  std::optional<std::string> bytes_;
};

class ArchiveReader {
 public:
  explicit ArchiveReader(std::string_view bytes) : rest_(bytes) {}

  template <typename... T>
  void operator()(T&... values) {
    (read(values), ...);
  }

  bool has_more() const { return !rest_.empty(); }

 private:
  template <typename T>
  void read(T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      copy(&value, sizeof(T));
    } else if constexpr (requires { value.fields(*this); }) {
      value.fields(*this);
    } else {
      uint64_t size = 0;
      read(size);
      require(size);
      value.resize(size);
      if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
        copy(value.data(), size * sizeof(value[0]));
      } else {
        for (auto& element : value) {
          read(element);
        }
      }
    }
  }

  void require(uint64_t size) const {
    if (size > rest_.size()) {
      throw UserError("stored data ends too early");
    }
  }

  void copy(void* to, size_t size) {
    require(size);
    rest_.remove_prefix(rest_.copy(static_cast<char*>(to), size));
  }

  std::string_view rest_;
};

}  // namespace sparseloom::training
