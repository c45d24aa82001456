// Arrow splits the rows and the fields. This file keeps track of the line that each came from.
#include <arrow/csv/parser.h>

#include <algorithm>

#include "training/data/files/arrow_status.h"
#include "training/data/files/csv_layout.h"
#include "training/data/files/formats.h"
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
    while (const std::shared_ptr<BlockParser> parser = parse()) {
      Block block{{text_.name()}, layout_.separator, std::move(lines_), {}, parser};
      for (const int position : positions) {
        auto& cells = block.columns.emplace_back().cells;
        if (position != kAbsent) {
          cells.resize(block.size());
          for_each_cell(*parser, position,
                        [&](size_t row, std::string_view cell) { cells[row] = trim_field(cell); });
        }
      }
      drop_blank_rows(*parser, block);
      if (block.size() > 0) {
        return block;
      }
    }
    return std::nullopt;
  }

 private:
  /// A row with another number of fields than the header.
  struct OddRow {
    std::string_view text;
    int fields;
  };

  int width() const { return static_cast<int>(layout_.names.size()); }

  /// Parses and consumes the whole rows that come next; null at the end.
  std::shared_ptr<BlockParser> parse() {
    do {
      if (layout_.separator == kDoubleColonStandIn[0]) {
        text_.replace(kDoubleColon, kDoubleColonStandIn);
      }
      auto parser = std::make_shared<BlockParser>(options_, width(), /*first_row=*/0);
      uint32_t size = 0;
      odd_rows_.clear();
      check_read(parser->Parse(text_.pending(), &size), text_.name());
      if (size > 0) {
        const std::vector<int64_t> skipped = blank_odd_lines();
        const int64_t first_line = text_.line();
        text_.consume(size);
        number_rows(*parser, first_line, skipped);
        return parser;
      }
    } while (text_.read_more());
    if (!text_.pending().empty()) {
      throw UserError(text_.name(), ", line ", text_.line(),
                      ": a quote is opened and never closed; if quotes are plain text in this "
                      "file, set data.quoted to false");
    }
    return nullptr;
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
    if (text_.line() - line != parser.num_rows() + std::ssize(skipped)) {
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
  }

  /// A blank row has nothing in any column, requested or not.
  void drop_blank_rows(const BlockParser& parser, Block& block) const {
    std::vector<bool> blank(block.size(), true);
    for (int column = 0; column < width(); ++column) {
      for_each_cell(parser, column, [&](size_t row, std::string_view cell) {
        blank[row] = blank[row] && trim(cell).empty();
      });
      if (std::find(blank.begin(), blank.end(), true) == blank.end()) {
        return;
      }
    }
    note(text_.name() + ": blank rows are skipped");
    block.drop_rows(blank);
  }

  TextFile text_;
  CsvLayout layout_;
  arrow::csv::ParseOptions options_;
  std::vector<OddRow> odd_rows_;
  std::vector<int64_t> lines_;
};

}  // namespace

std::unique_ptr<FileReader> open_csv(TextFile text, const FileOptions& options,
                                     const std::vector<ColumnRequest>& requests) {
  return std::make_unique<CsvReader>(std::move(text), options, requests);
}

}  // namespace sparseloom::training
