// From a file's bytes to text.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace arrow::io {
class InputStream;
}

namespace sparseloom::training {

bool is_parquet(const std::filesystem::path& file);

int64_t count_lines(std::string_view text);

/// A window that moves over a file, decompressed, in UTF-8, with every line ended by "\n".
class TextFile {
 public:
  static constexpr size_t kMaxLineBytes = 16 << 20;

  /// Reads at least one line. With no `encoding`, the file is UTF-8.
  TextFile(const std::filesystem::path& file, std::string encoding);

  const std::string& name() const { return name_; }
  /// What was read and not yet consumed, and the line on which it starts.
  std::string_view pending() const { return std::string_view(text_).substr(start_); }
  int64_t line() const { return line_; }

  /// Adds to pending(); false at the end of the file.
  bool read_more();
  void consume(size_t bytes);
  /// Consumes a line, and returns it without its end. Valid until the next call.
  std::optional<std::string_view> next_line();
  /// Replaces text in pending() by other text of the same length.
  void replace(std::string_view from, std::string_view to);

 private:
  void decode(bool at_end);
  [[noreturn]] void refuse_bytes(int64_t line, const std::string& fault) const;
  void unify_line_ends(size_t from);

  std::string name_;
  std::string encoding_;
  std::shared_ptr<arrow::io::InputStream> stream_;
  std::shared_ptr<void> converter_;
  std::string bytes_;
  std::string text_;
  size_t start_ = 0;
  int64_t line_ = 1;
  bool after_carriage_return_ = false;
  bool ends_line_ = true;
};

}  // namespace sparseloom::training
