// Arrow splits the rows and the fields. This file keeps track of the line that each came from.
#include <arrow/csv/parser.h>

#include <algorithm>
#include <bitset>
#include <map>
#include <numeric>
#include <set>

#include "training/io/tables/arrow_status.h"
#include "training/io/tables/csv_layout.h"
#include "training/io/tables/formats.h"
#include "training/io/tables/stray_quotes.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

using arrow::csv::BlockParser;

/// Calls visit(row, text, is_quoted) for each cell of a column.
template <typename Visit>
void for_each_cell(const BlockParser& parser, int column, const Visit& visit) {
  size_t row = 0;
  std::ignore =
      parser.VisitColumn(column, [&](const uint8_t* data, uint32_t size, bool is_quoted, auto...) {
        visit(row++, std::string_view(reinterpret_cast<const char*>(data), size), is_quoted);
        return arrow::Status::OK();
      });
}

/// Whether the rows have anything but visible ASCII, separators and line ends.
bool may_hold_spaces(std::string_view rows, char separator) {
  constexpr size_t kSpan = 128;  // A loop of fixed length is vectorised.
  const auto is_other = [=](signed char c) -> uint8_t {
    return (c <= ' ') & (c != '\n') & (c != separator);
  };
  uint8_t found = 0;
  for (; found == 0 && rows.size() >= kSpan; rows.remove_prefix(kSpan)) {
    for (size_t i = 0; i < kSpan; ++i) {
      found |= is_other(rows[i]);
    }
  }
  return found != 0 || std::ranges::any_of(rows, is_other);
}

class CsvReader final : public FileReader {
 public:
  CsvReader(TextFile text, const FileOptions& options, const std::vector<ColumnRequest>& requests)
      : text_(std::move(text)),
        layout_(find_csv_layout(text_.pending(), text_.name(), options, requests)),
        options_(parse_options(layout_.separator, options)),
        trusts_quotes_(options.quoted.has_value()) {
    text_.consume(layout_.data_offset);
    options_.invalid_row_handler = [this](const arrow::csv::InvalidRow& row) {
      odd_rows_.push_back({row.text, row.actual_columns});
      return arrow::csv::InvalidRowResult::Skip;
    };
  }

  std::vector<std::string> names() const override { return layout_.names; }

  std::string last_lines() const override { return last_lines_; }

  std::optional<Block> next(const std::vector<Wanted>& columns) override {
    while (true) {
      if (layout_.separator == kDoubleColonStandIn[0]) {
        text_.replace(kDoubleColon, kDoubleColonStandIn);
      }
      if (const std::shared_ptr<BlockParser> parser = parse()) {
        if (Block block = to_block(parser, columns); block.size() > 0) {
          return block;
        }
      } else if (!read_more()) {
        for (const auto& [which, rows] : std::exchange(skipped_, {})) {
          note_skipped(text_.name(), rows.count, "row",
                       concat(which, ", from line ", rows.first_line));
        }
        return std::nullopt;
      }
    }
  }

 private:
  static constexpr const char* kBlank = "with nothing in any column";

  struct Skipped {
    int64_t first_line = INT64_MAX;
    int64_t count = 0;
  };

  /// A row with another number of fields than the header.
  struct OddRow {
    std::string_view text;
    int fields;
  };

  int width() const { return static_cast<int>(layout_.names.size()); }

  void skip(const std::string& which, int64_t line) {
    Skipped& rows = skipped_[which];
    rows = {std::min(rows.first_line, line), rows.count + 1};
  }

  void consume(size_t bytes) {
    std::string_view lines = text_.pending().substr(0, bytes);
    lines = lines.substr(0, lines.find_last_not_of(std::string{' ', '\n', layout_.separator}) + 1);
    size_t start = lines.size();
    for (int count = 0; count < 3 && start > 0 && start != lines.npos; ++count) {
      start = lines.rfind('\n', start - 1);
    }
    if (!lines.empty()) {
      last_lines_ = lines.substr(start + 1);
    }
    text_.consume(bytes);
  }

  bool read_more() {
    const bool has_more = text_.read_more();
    if (!has_more && !text_.pending().empty()) {
      throw UserError(text_.name(), ", line ", text_.line(),
                      ": a quote is opened and never closed; if quotes are plain text in this "
                      "file, set data.quoted to false");
    }
    return has_more;
  }

  /// Consumes whole rows; null if none is pending.
  std::shared_ptr<BlockParser> parse() {
    arrow::csv::ParseOptions options = options_;
    options.quoting &= text_.pending().find('"') != std::string_view::npos;  // Faster without.
    auto parser = std::make_shared<BlockParser>(options, width(), /*first_row=*/0);
    uint32_t size = 0;
    odd_rows_.clear();
    check_read(parser->Parse(text_.pending(), &size), text_.name());
    if (size == 0) {
      return nullptr;
    }
    may_need_trimming_ = may_hold_spaces(text_.pending().substr(0, size), layout_.separator);
    const std::vector<int64_t> skipped = blank_odd_lines();
    const int64_t first_line = text_.line();
    consume(size);
    for (const int64_t line : skipped) {
      skip(kBlank, line);
    }
    number_rows(*parser, first_line, skipped);
    return parser;
  }

  Block to_block(const std::shared_ptr<BlockParser>& parser, const std::vector<Wanted>& columns) {
    Block block{{text_.name()}, layout_.separator, std::move(lines_), {}, parser};
    for (const auto& [position, as_text] : columns) {
      auto& cells = block.columns.emplace_back().cells;
      if (position != kAbsent) {
        cells.reserve(block.size());
        for_each_cell(*parser, position, [&](size_t /*row*/, std::string_view text, bool) {
          cells.emplace_back(text);
        });
        for (size_t row = 0; may_need_trimming_ && row < cells.size(); ++row) {
          cells[row] = Cell(trim_field(cells[row].text()));
        }
      }
    }
    if (may_lack_data(*parser)) {
      drop_rows_without_data(*parser, block);
    }
    return block;
  }

  /// The lines of the odd rows, all of which must be blank.
  std::vector<int64_t> blank_odd_lines() const {
    std::vector<int64_t> lines;
    int64_t line = text_.line();
    const char* counted = text_.pending().data();
    const std::string blank = {' ', '\t', '\n', layout_.separator};
    for (const OddRow& row : odd_rows_) {
      // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the end of a range
      line += count_lines({counted, row.text.data()});
      counted = row.text.data();
      if (row.text.find_first_not_of(blank) != std::string_view::npos) {
        throw UserError(
            text_.name(), ", line ", line, ": expected ", width(), " columns, found ", row.fields,
            " in ", quote(row.text),
            row.text.find("\\\"") == row.text.npos
                ? ""
                : "; if backslashes escape quotes, as Spark has it, set data.escaped to true");
      }
      lines.push_back(line);
    }
    return lines;
  }

  void number_rows(const BlockParser& parser, int64_t line, const std::vector<int64_t>& skipped) {
    lines_.assign(parser.num_rows(), 1);  // At first, how many lines each row takes.
    const bool has_breaks = text_.line() - line != parser.num_rows() + std::ssize(skipped);
    if (has_breaks) {
      may_need_trimming_ = true;
      for (int column = 0; column < width(); ++column) {
        for_each_cell(parser, column, [&](size_t row, std::string_view cell, bool) {
          lines_[row] += count_lines(cell);
        });
      }
    }
    auto next_skipped = skipped.begin();
    for (int64_t& row : lines_) {
      for (; next_skipped != skipped.end() && *next_skipped == line; ++next_skipped) {
        ++line;
      }
      line += std::exchange(row, line);
    }
    if (has_breaks && !trusts_quotes_) {
      refuse_stray_quotes(parser);
    }
  }

  void refuse_stray_quotes(const BlockParser& parser) const {
    const size_t width = layout_.names.size();
    std::vector<std::string_view> cells(parser.num_rows() * width);
    for (size_t column = 0; column < width; ++column) {
      for_each_cell(parser, static_cast<int>(column), [&](size_t row, std::string_view cell, bool) {
        cells[row * width + column] = cell;
      });
    }
    for (size_t i = 0; i < cells.size(); ++i) {
      if (cells[i].find('\n') != std::string_view::npos &&
          has_swallowed_rows(std::span(cells).subspan(i - i % width, width), i % width,
                             layout_.separator)) {
        throw UserError(
            text_.name(), ", line ", lines_[i / width], ": a quote here takes in ",
            count_lines(cells[i]), " more lines that look like rows; set data.quoted ",
            "to false if quotes are plain text in this file, or to true if this is one value");
      }
    }
  }

  /// The rows in which `matches(column, text, is_quoted)` holds for every cell.
  template <typename Matches>
  std::vector<int32_t> rows_where(const BlockParser& parser, const Matches& matches) const {
    std::vector<int32_t> rows(parser.num_rows());
    std::iota(rows.begin(), rows.end(), 0);
    std::vector<bool> differs(rows.size());
    for (int column = 0; column < width() && !rows.empty(); ++column) {
      for_each_cell(parser, column, [&](size_t row, std::string_view cell, bool is_quoted) {
        differs[row] = differs[row] || !matches(column, cell, is_quoted);
      });
      std::erase_if(rows, [&](int32_t row) { return differs[row]; });
    }
    return rows;
  }

  /// Whether a row starts as a blank one or a header could. In most files none does.
  bool may_lack_data(const BlockParser& parser) const {
    std::bitset<256> initials;
    for (const std::string& name : layout_.names) {
      initials.set(static_cast<unsigned char>(name[0]));
    }
    bool found = false;
    for_each_cell(parser, 0, [&](size_t /*row*/, std::string_view cell, bool /*is_quoted*/) {
      const auto initial = static_cast<unsigned char>(cell.empty() ? ' ' : cell[0]);
      found |= initial <= '#' || initial > '~' || initials[initial];
    });
    return found;
  }

  /// Blank rows, and the header again, as when files are joined.
  void drop_rows_without_data(const BlockParser& parser, Block& block) {
    // With one column, "" is how a row without a value is told from an empty line.
    const auto is_blank = [&](int /*column*/, std::string_view cell, bool is_quoted) {
      return trim(cell).empty() && !(is_quoted && width() == 1);
    };
    const auto is_own_name = [&](int column, std::string_view cell, bool /*is_quoted*/) {
      // The first name may follow a byte-order mark.
      const std::string& name = layout_.names[column];
      return width() > 1 && (column == 0 ? cell.ends_with(name) : trim_field(cell) == name);
    };
    std::vector<bool> drop(block.size());
    for (const auto& [which, rows] : {std::pair(kBlank, rows_where(parser, is_blank)),
                                      {"like the header", rows_where(parser, is_own_name)}}) {
      for (const int32_t row : rows) {
        skip(which, block.lines[row]);
        drop[row] = true;
      }
    }
    refuse_other_headers(parser, block, drop);
    if (std::find(drop.begin(), drop.end(), true) != drop.end()) {
      block.drop_rows(drop);
    }
  }

  /// Below a header with its names in another order, every value would be in the wrong column.
  void refuse_other_headers(const BlockParser& parser, const Block& block,
                            const std::vector<bool>& is_dropped) const {
    const std::set<std::string_view> names(layout_.names.begin(), layout_.names.end());
    const auto is_name = [&](int /*column*/, std::string_view cell, bool /*is_quoted*/) {
      return names.contains(trim_field(cell)) && !is_integer(cell);
    };
    std::map<int32_t, std::set<std::string_view>> found;
    for (const int32_t row : width() > 2 ? rows_where(parser, is_name) : std::vector<int32_t>()) {
      found.try_emplace(row);
    }
    for (int column = 0; column < width() && !found.empty(); ++column) {
      for_each_cell(parser, column, [&](size_t row, std::string_view cell, bool /*is_quoted*/) {
        if (const auto cells = found.find(row); cells != found.end()) {
          cells->second.insert(trim_field(cell));
        }
      });
    }
    for (const auto& [row, cells] : found) {
      if (!is_dropped[row] && cells == names) {
        throw UserError(text_.name(), ", line ", block.lines[row],
                        ": is a header with the columns ",
                        "in another order; put the rows below it in a file of their own");
      }
    }
  }

  TextFile text_;
  CsvLayout layout_;
  arrow::csv::ParseOptions options_;
  bool trusts_quotes_;
  bool may_need_trimming_ = false;  // the latest rows; visiting each cell for that is slow
  std::vector<OddRow> odd_rows_;
  std::vector<int64_t> lines_;
  std::map<std::string, Skipped> skipped_;
  std::string last_lines_;
};

}  // namespace

std::unique_ptr<FileReader> open_csv(TextFile text, const FileOptions& options,
                                     const std::vector<ColumnRequest>& requests) {
  return std::make_unique<CsvReader>(std::move(text), options, requests);
}

}  // namespace sparseloom::training
