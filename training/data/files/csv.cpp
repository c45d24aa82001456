// Arrow splits the rows and the fields, unless they are plain. This file keeps track of the line
// that each came from.
#include <arrow/csv/parser.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "training/data/files/arrow_status.h"
#include "training/data/files/csv_layout.h"
#include "training/data/files/formats.h"
#include "training/data/files/plain_rows.h"
#include "training/data/values/cell.h"

namespace sparseloom::training {
namespace {

using arrow::csv::BlockParser;

/// Calls visit(row, text) for each cell of a column.
template <typename Visit>
void for_each_cell(const BlockParser& parser, int column, const Visit& visit) {
  size_t row = 0;
  std::ignore = parser.VisitColumn(column, [&](const uint8_t* data, uint32_t size, auto...) {
    visit(row++, std::string_view(reinterpret_cast<const char*>(data), size));
    return arrow::Status::OK();
  });
}

/// Up to `count` whole lines.
std::string_view first_lines(std::string_view text, int64_t count) {
  size_t size = 0;
  for (size_t end = 0; count > 0 && (end = text.find('\n', size)) != text.npos; --count) {
    size = end + 1;
  }
  return text.substr(0, size);
}

class CsvReader final : public FileReader {
 public:
  CsvReader(TextFile text, const FileOptions& options, const std::vector<ColumnRequest>& requests)
      : text_(std::move(text)),
        layout_(find_csv_layout(text_.pending(), text_.name(), options, requests)),
        options_(parse_options(layout_.separator, options)) {
    text_.consume(layout_.data_offset);
    options_.invalid_row_handler = [this](const arrow::csv::InvalidRow& row) {
      odd_rows_.push_back({row.text, row.actual_columns});
      return arrow::csv::InvalidRowResult::Skip;
    };
  }

  std::vector<std::string> names() const override { return layout_.names; }

  std::optional<Block> next(const std::vector<int>& positions) override {
    while (true) {
      if (layout_.separator == kDoubleColonStandIn[0]) {
        text_.replace(kDoubleColon, kDoubleColonStandIn);
      }
      if (std::optional<Block> block = split_if_plain(positions)) {
        return block;
      }
      if (const std::shared_ptr<BlockParser> parser = parse()) {
        if (Block block = to_block(parser, positions); block.size() > 0) {
          return block;
        }
      } else if (!read_more()) {
        return std::nullopt;
      }
    }
  }

 private:
  /// A row with another number of fields than the header.
  struct OddRow {
    std::string_view text;
    int fields;
  };

  int width() const { return static_cast<int>(layout_.names.size()); }

  bool read_more() {
    const bool has_more = text_.read_more();
    if (!has_more && !text_.pending().empty()) {
      throw UserError(text_.name(), ", line ", text_.line(),
                      ": a quote is opened and never closed; if quotes are plain text in this "
                      "file, set data.quoted to false");
    }
    return has_more;
  }

  /// Consumes the whole lines that are pending, if there are some and all are plain.
  std::optional<Block> split_if_plain(const std::vector<int>& positions) {
    // Ids are numbered block by block, so a block ends where Arrow would end it.
    const std::string_view lines = first_lines(text_.pending(), arrow::csv::kMaxParserNumRows);
    if (lines.empty() || (options_.quoting && lines.find(options_.quote_char) != lines.npos)) {
      return std::nullopt;
    }
    std::optional<Block> block = split_plain_rows(lines, text_.line(), layout_, positions);
    if (block) {
      block->source = {text_.name()};
      text_.consume(lines.size());
    }
    return block;
  }

  /// Consumes whole rows of any kind; null if none is pending.
  std::shared_ptr<BlockParser> parse() {
    auto parser = std::make_shared<BlockParser>(options_, width(), /*first_row=*/0);
    uint32_t size = 0;
    odd_rows_.clear();
    check_read(parser->Parse(text_.pending(), &size), text_.name());
    if (size == 0) {
      return nullptr;
    }
    const std::vector<int64_t> skipped = blank_odd_lines();
    const int64_t first_line = text_.line();
    text_.consume(size);
    number_rows(*parser, first_line, skipped);
    return parser;
  }

  Block to_block(const std::shared_ptr<BlockParser>& parser, const std::vector<int>& positions) {
    Block block{{text_.name()}, layout_.separator, std::move(lines_), {}, parser};
    for (const int position : positions) {
      auto& cells = block.columns.emplace_back().cells;
      if (position != kAbsent) {
        cells.resize(block.size());
        for_each_cell(*parser, position,
                      [&](size_t row, std::string_view cell) { cells[row] = trim_field(cell); });
      }
    }
    drop_rows_without_data(*parser, block);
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
        throw UserError(text_.name(), ", line ", line, ": expected ", width(), " columns, found ",
                        row.fields, " in ", quote(row.text));
      }
      lines.push_back(line);
    }
    return lines;
  }

  void number_rows(const BlockParser& parser, int64_t line, const std::vector<int64_t>& skipped) {
    lines_.assign(parser.num_rows(), 1);  // At first, how many lines each row takes.
    const bool has_breaks = text_.line() - line != parser.num_rows() + std::ssize(skipped);
    if (has_breaks) {
      for (int column = 0; column < width(); ++column) {
        for_each_cell(parser, column,
                      [&](size_t row, std::string_view cell) { lines_[row] += count_lines(cell); });
      }
    }
    auto next_skipped = skipped.begin();
    for (int64_t& row : lines_) {
      for (; next_skipped != skipped.end() && *next_skipped == line; ++next_skipped) {
        ++line;
      }
      line += std::exchange(row, line);
    }
    for (int column = 0; has_breaks && column < width(); ++column) {
      for_each_cell(parser, column, [&](size_t row, std::string_view cell) {
        note_if_like_rows(cell, column, lines_[row]);
      });
    }
  }

  /// Quotes that were meant as text, as in 32", make one value of all the rows between them.
  void note_if_like_rows(std::string_view cell, int column, int64_t line) {
    const int64_t breaks = count_lines(cell);
    const std::string_view last_line = cell.substr(cell.rfind('\n') + 1);
    if (breaks > 0 && width() > 1 && std::ranges::count(last_line, layout_.separator) == column &&
        std::ranges::count(cell, layout_.separator) == breaks * (width() - 1)) {
      note_once("swallowed rows", line,
                concat("warning: one quoted value takes in ", breaks,
                       " more lines that look like rows; "
                       "if quotes are plain text in this file, set data.quoted to false"));
    }
  }

  /// Blank rows, and the header again, as when files are joined.
  void drop_rows_without_data(const BlockParser& parser, Block& block) {
    std::vector<bool> drop(block.size());
    const auto mark = [&](const std::string& what, const auto& matches) {
      std::vector<int32_t> rows(block.size());
      std::iota(rows.begin(), rows.end(), 0);
      std::vector<bool> differs(block.size());
      for (int column = 0; column < width() && !rows.empty(); ++column) {
        for_each_cell(parser, column, [&](size_t row, std::string_view cell) {
          differs[row] = differs[row] || !matches(column, cell);
        });
        std::erase_if(rows, [&](int32_t row) { return differs[row]; });
      }
      for (const int32_t row : rows) {
        note_once(what, block.lines[row], what + " are skipped, here and below");
        drop[row] = true;
      }
    };
    mark("blank rows", [](int /*column*/, std::string_view cell) { return trim(cell).empty(); });
    mark("repeats of the header", [&](int column, std::string_view cell) {
      // The first name may follow a byte-order mark.
      const std::string& name = layout_.names[column];
      return width() > 1 && (column == 0 ? cell.ends_with(name) : trim_field(cell) == name);
    });
    if (std::find(drop.begin(), drop.end(), true) != drop.end()) {
      block.drop_rows(drop);
    }
  }

  void note_once(const std::string& kind, int64_t line, const std::string& message) {
    if (noted_.insert(kind).second) {
      note(concat(text_.name(), ", line ", line, ": ", message));
    }
  }

  TextFile text_;
  CsvLayout layout_;
  arrow::csv::ParseOptions options_;
  std::vector<OddRow> odd_rows_;
  std::vector<int64_t> lines_;
  std::set<std::string> noted_;
};

}  // namespace

std::unique_ptr<FileReader> open_csv(TextFile text, const FileOptions& options,
                                     const std::vector<ColumnRequest>& requests) {
  return std::make_unique<CsvReader>(std::move(text), options, requests);
}

}  // namespace sparseloom::training
