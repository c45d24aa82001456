#include "training/data/files/plain_rows.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <set>

#include "training/data/files/text.h"
#include "training/data/values/words.h"

namespace sparseloom::training {
namespace {

/// Lines are split in tiles that fit in L1.
constexpr size_t kTileBytes = 8192;
constexpr size_t kSpan = 64;
/// Most cells are copied with one move of this many bytes.
constexpr size_t kShortCell = 16;

/// A bit for each of `kSpan` bytes, set if the byte ends a field.
uint64_t field_ends(const char* text, char separator) {
  std::array<uint8_t, kSpan> is_end{};
  for (size_t i = 0; i < kSpan; ++i) {
    is_end[i] = (text[i] == separator) | (text[i] == '\n');
  }
  // This factor moves the lowest bit of each byte of a word into the highest byte.
  constexpr uint64_t kGather = 0x0102040810204080;
  const auto words = std::bit_cast<std::array<uint64_t, kSpan / 8>>(is_end);
  uint64_t bits = 0;
#pragma GCC unroll 8
  for (size_t i = 0; i < words.size(); ++i) {
    bits |= (words[i] * kGather >> 56) << (8 * i);
  }
  return bits;
}

/// A few whole lines, and where their fields start.
class Tile {
 public:
  explicit Tile(const CsvLayout& layout)
      : layout_(layout),
        width_(layout.names.size()),
        names_(layout.names.begin(), layout.names.end()) {
    for (const std::string& name : layout.names) {
      starts_a_name_[static_cast<unsigned char>(name[0])] = true;
    }
  }

  /// Returns whether all the lines are plain.
  bool split(std::string_view lines) {
    text_.assign(lines).append(kSpan, '\0');
    rows_ = count_lines(lines);
    if (list_starts(lines.size()) != rows_ * width_) {
      return false;
    }
    for (size_t row = 0; row < rows_; ++row) {
      if (text_[starts_[(row + 1) * width_] - 1] != '\n' || might_be_blank(row) ||
          might_be_header(row)) {
        return false;
      }
    }
    return true;
  }

  size_t rows() const { return rows_; }

  /// Puts the text of a column's cells side by side at `out`, and returns where that ends.
  char* copy_column(size_t column, Cell* cell, char* out) const {
    const char* text = text_.data();
    const uint32_t* start = &starts_[column];
    const size_t width = width_;
    const size_t rows = rows_;
    for (const Cell* end = cell + rows; cell < end; start += width) {
      __builtin_prefetch(cell + rows);  // For the next tile; no processor follows so many streams.
      const std::string_view field = trim_field({text + start[0], start[1] - start[0] - 1});
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the tile is padded
      std::memcpy(out, field.data(), kShortCell);
      if (field.size() > kShortCell) {
        field.copy(out, field.size());
      }
      *cell++ = Cell({out, field.size()});
      out += field.size();
    }
    return out;
  }

 private:
  /// Returns the number of fields.
  size_t list_starts(size_t bytes) {
    constexpr int kAtOnce = 4;  // How many a span has is hard to predict.
    starts_.resize(std::max(starts_.size(), 1 + bytes + kAtOnce));
    uint32_t* next = &starts_[1];
    const char* text = text_.data();
    const char separator = layout_.separator;
    for (uint32_t offset = 0; offset < bytes; offset += kSpan) {
      for (uint64_t ends = field_ends(text + offset, separator); ends != 0;) {
#pragma GCC unroll 4
        for (int i = 0; i < kAtOnce; ++i) {
          *next = offset + 1 + std::countr_zero(ends | uint64_t{1} << 63);
          next += ends != 0;
          ends &= ends - 1;
        }
      }
    }
    return next - &starts_[1];
  }

  std::string_view fields(size_t first, size_t count) const {
    return {&text_[starts_[first]], starts_[first + count] - starts_[first] - 1};
  }

  bool might_be_blank(size_t row) const {
    // The bytes of a no-break space are 0xC2 and 0xA0.
    return std::ranges::all_of(fields(row * width_, width_), [&](unsigned char c) {
      return c <= ' ' || c == 0xC2 || c == 0xA0 || static_cast<char>(c) == layout_.separator;
    });
  }

  bool might_be_header(size_t row) const {
    const auto is_name = [&](std::string_view field) {
      return (field.empty() || starts_a_name_[static_cast<unsigned char>(field[0])]) &&
             names_.contains(field);
    };
    const std::string_view first = fields(row * width_, 1);
    return is_name(trim_field(fields((row + 1) * width_ - 1, 1))) &&
           (first.ends_with(layout_.names.front()) || is_name(trim_field(first)));
  }

  const CsvLayout& layout_;
  size_t width_;
  std::set<std::string_view> names_;
  std::array<bool, 256> starts_a_name_{};
  size_t rows_ = 0;
  std::string text_;
  std::vector<uint32_t> starts_;  // of each field in turn, and then of what follows the last
};

/// Two requests may name one column.
size_t most_repeats(const std::vector<FileReader::Wanted>& columns, size_t width) {
  std::vector<size_t> counts(width);
  for (const auto& [position, as_text] : columns) {
    if (position != FileReader::kAbsent) {
      ++counts[position];
    }
  }
  return std::ranges::max(counts);
}

}  // namespace

std::optional<Block> split_plain_rows(std::string_view lines, int64_t first_line,
                                      const CsvLayout& layout,
                                      const std::vector<FileReader::Wanted>& columns) {
  const std::shared_ptr<char[]> storage = std::make_unique_for_overwrite<char[]>(
      lines.size() * most_repeats(columns, layout.names.size()) + kShortCell);
  Block block{.separator = layout.separator,
              .lines = std::vector<int64_t>(count_lines(lines)),
              .columns = std::vector<CellColumn>(columns.size()),
              .storage = storage};
  if (block.size() * layout.names.size() > lines.size()) {
    return std::nullopt;  // Before memory is reserved for cells that cannot be there.
  }
  std::iota(block.lines.begin(), block.lines.end(), first_line);

  Tile tile(layout);
  char* out = storage.get();
  for (size_t row = 0; row < block.size(); row += tile.rows()) {
    const size_t bytes = lines.find('\n', std::min(kTileBytes, lines.size() - 1)) + 1;
    if (!tile.split(lines.substr(0, bytes))) {
      return std::nullopt;
    }
    lines.remove_prefix(bytes);
    for (size_t i = 0; i < columns.size(); ++i) {
      if (columns[i].position != FileReader::kAbsent) {
        block.columns[i].cells.resize(block.size());
        out = tile.copy_column(columns[i].position, &block.columns[i].cells[row], out);
      }
    }
  }
  return block;
}

}  // namespace sparseloom::training
