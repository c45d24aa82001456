#include "training/io/tables/csv_layout.h"

#include <arrow/csv/parser.h>

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <tuple>

#include "training/io/tables/text.h"
#include "training/io/values/number.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

constexpr size_t kSampleRecords = 64;
constexpr size_t kMostCommentLines = 1000;

struct Record {
  std::vector<std::string> fields;
  size_t start = 0;
  size_t end = 0;

  bool has_hash = false;  ///< at its start
  bool has_hash_and_space = false;

  size_t filled() const { return fields.size() - std::ranges::count(fields, ""); }
  /// "# Nodes: 4" is one, and "#ff0000,3" is not.
  bool is_remark() const {
    return has_hash_and_space && (fields[0] == "#" || std::ranges::none_of(fields, is_number));
  }
};

/// The first records that are not blank, as one separator splits them.
struct Reading {
  char separator = ',';
  std::vector<Record> records;
};

Reading read_records(std::string sample, const std::string& separator, const FileOptions& options) {
  Reading reading{separator[0]};
  if (separator == kDoubleColon) {
    reading.separator = kDoubleColonStandIn[0];
    for (size_t at = 0; (at = sample.find(kDoubleColon, at)) != std::string::npos;) {
      sample.replace(at, kDoubleColon.size(), kDoubleColonStandIn);
    }
  }
  for (size_t offset = 0, hashes = 0; reading.records.size() < kSampleRecords + hashes;) {
    offset = std::min(sample.find_first_not_of('\n', offset), sample.size());
    arrow::csv::BlockParser parser(parse_options(reading.separator, options), /*num_cols=*/-1,
                                   /*first_row=*/-1, /*max_num_rows=*/1);
    uint32_t size = 0;
    if (!parser.Parse(std::string_view(sample).substr(offset), &size).ok() || size == 0) {
      break;
    }
    Record record{.start = offset,
                  .end = offset + size,
                  .has_hash = sample[offset] == '#',
                  .has_hash_and_space = sample.substr(offset, 2) == "# "};
    hashes += hashes < kMostCommentLines && record.has_hash_and_space ? 1 : 0;
    offset = record.end;
    // One column past the limit is enough to refuse the file.
    std::ignore = parser.VisitLastRow([&](const uint8_t* data, uint32_t length, auto...) {
      if (record.fields.size() <= kMaxColumns) {
        record.fields.emplace_back(trim_field({reinterpret_cast<const char*>(data), length}));
      }
      return arrow::Status::OK();
    });
    if (record.filled() > 0) {
      reading.records.push_back(std::move(record));
    }
  }
  return reading;
}

struct Header {
  const Reading* reading = nullptr;
  size_t record = 0;
  size_t matches = 0;
};

/// Whether most records after one have its width, give or take a separator at the end.
bool fits_the_rest(const Reading& reading, size_t record) {
  const auto width = std::ssize(reading.records[record].fields);
  const auto rest = std::span(reading.records).subspan(record + 1);
  return 2 * std::ranges::count_if(rest,
                                   [&](const Record& other) {
                                     return other.fields.size() > 1 &&
                                            std::abs(std::ssize(other.fields) - width) <= 1;
                                   }) >
         std::ssize(rest);
}

/// The record that holds most of the wanted names. Of equals, the first that fits the rest, since a
/// value further down may be a name too; else the widest.
Header header_by_names(const std::vector<Reading>& readings, const std::set<std::string>& wanted) {
  Header best;
  std::tuple<size_t, size_t, size_t> best_score;
  for (const Reading& reading : readings) {
    for (size_t i = 0; i < reading.records.size(); ++i) {
      const Record& record = reading.records[i];
      std::set<std::string> found;
      for (const std::string& field : record.fields) {
        if (std::string name = loose_name(field); wanted.contains(name)) {
          found.insert(std::move(name));
        }
      }
      // A title may be padded with separators, and has spaces between its words.
      const bool like_title = reading.separator == ' ' || record.filled() == 1;
      const size_t earliness = !like_title && fits_the_rest(reading, i) ? ~record.start : 0;
      const std::tuple score(found.size(), earliness, like_title ? 1 : record.fields.size());
      if (!found.empty() && score > best_score) {
        best = {&reading, i, found.size()};
        best_score = score;
      }
    }
  }
  return best;
}

/// The first full record of the usual width, under the separator that gives most records one width.
/// Of equals, the one that gives `expected_width`.
Header header_by_shape(const std::vector<Reading>& readings, size_t expected_width) {
  Header best{&readings.front()};
  size_t best_score = 0;
  for (const Reading& reading : readings) {
    std::map<size_t, size_t> counts;
    for (const Record& record : reading.records) {
      counts[record.fields.size()] += record.is_remark() ? 0 : 1;
    }
    for (const auto& [width, count] : counts) {
      const auto first = std::ranges::find_if(reading.records, [width = width](const Record& r) {
        return r.fields.size() == width && r.filled() > 1 && !r.is_remark();
      });
      // Spaces occur within values too, so they count for half.
      const size_t score = count * (reading.separator == ' ' ? 2 : 4) + (width == expected_width);
      if (first != reading.records.end() && score > best_score) {
        best = {&reading, static_cast<size_t>(first - reading.records.begin())};
        best_score = score;
      }
    }
  }
  return best;
}

/// A title has few fields, and a first row of names has no numbers.
bool is_row_like(const Record& record, const Record& row) {
  const auto has_number = [](const Record& r) { return std::ranges::any_of(r.fields, is_number); };
  return record.fields.size() == row.fields.size() && record.filled() >= row.filled() &&
         !record.has_hash && has_number(record) &&
         std::ranges::equal(record.fields, row.fields, {}, is_number, is_number);
}

CsvLayout with_header(const Header& header, std::string_view sample, const std::string& file) {
  const std::vector<Record>& records = header.reading->records;
  const Record& record = records[header.record];
  if (record.fields.size() > kMaxColumns) {
    throw UserError(file, ": has more than the limit of ", kMaxColumns, " columns");
  }
  const auto line_of = [&](const Record& r) { return count_lines(sample.substr(0, r.start)) + 1; };
  for (const Record& above : std::span(records).first(header.record)) {
    if (header.record + 1 < records.size() && is_row_like(above, records[header.record + 1])) {
      throw UserError(file, ", line ", line_of(above),
                      ": looks like a row, but the header is below ", "it, on line ",
                      line_of(record));
    }
  }
  if (header.record > 0) {
    note_skipped(file, line_of(record) - 1, "line", "above the header");
  }
  CsvLayout layout{header.reading->separator, record.fields, record.end};
  // A separator may end the header but not the rows, or the rows but not the header.
  const auto rows = std::span(records).subspan(header.record + 1);
  const size_t width = layout.names.size();
  const auto all_rows = [&](auto holds) {
    return !rows.empty() && std::ranges::all_of(rows, holds);
  };
  if (all_rows([&](auto& r) { return r.fields.size() == width + 1 && r.fields.back().empty(); })) {
    layout.names.emplace_back();
  } else if (layout.names.back().empty() &&
             all_rows([&](auto& r) { return r.fields.size() == width - 1; })) {
    layout.names.pop_back();
  } else if (int64_t number = 0; all_rows([&](auto& r) {
               return r.fields.size() == width + 1 && r.fields[0] == std::to_string(++number);
             })) {
    layout.names.emplace(layout.names.begin());  // R leaves its row numbers out of the header.
  }
  return layout;
}

CsvLayout without_header(const Header& shape, const std::string& file, const FileOptions& options,
                         const std::vector<ColumnRequest>& requests) {
  const Reading& reading = *shape.reading;
  const size_t width = reading.records[shape.record].fields.size();
  const auto first = std::ranges::find_if(reading.records, [&](const Record& record) {
    return !record.has_hash || (record.fields.size() == width && !record.is_remark());
  });
  const bool has_rows = first != reading.records.end();
  CsvLayout layout{reading.separator, options.columns,
                   has_rows ? first->start : reading.records.back().end};
  if (first != reading.records.begin()) {
    note_skipped(file, first - reading.records.begin(), "line", "of comments");
  }
  if (!has_rows) {
    return layout;
  }
  // A file for prediction may lack the columns that only training needs.
  std::vector<std::string> fewer = options.columns;
  for (const ColumnRequest& request : requests) {
    if (request.optional && fewer.size() > first->fields.size()) {
      std::erase(fewer, request.name);
    }
  }
  if (fewer.size() == first->fields.size()) {
    layout.names = std::move(fewer);
  }
  return layout;
}

}  // namespace

arrow::csv::ParseOptions parse_options(char separator, const FileOptions& options) {
  auto parse = arrow::csv::ParseOptions::Defaults();
  parse.delimiter = separator;
  parse.quoting = options.quoted.value_or(true);
  parse.escaping = options.escaped;
  parse.newlines_in_values = true;
  parse.ignore_empty_lines = false;
  return parse;
}

CsvLayout find_csv_layout(std::string_view sample, const std::string& file,
                          const FileOptions& options, const std::vector<ColumnRequest>& requests) {
  std::vector<std::string> separators = {",", "\t", ";", "|", std::string(kDoubleColon), " "};
  if (!options.separator.empty()) {
    separators = {options.separator};
  }
  std::vector<Reading> readings;
  for (const std::string& separator : separators) {
    if (Reading reading = read_records(std::string(sample), separator, options);
        !reading.records.empty()) {
      readings.push_back(std::move(reading));
    }
  }
  if (readings.empty()) {
    throw UserError(file, trim(sample).empty() ? ": the file is empty"
                                               : ", line 1: a quote is opened and never closed");
  }

  std::set<std::string> wanted;
  for (const ColumnRequest& request : requests) {
    wanted.insert(loose_name(request.name));
  }
  for (const std::string& name : options.columns) {
    wanted.insert(loose_name(name));
  }
  const Header named = header_by_names(readings, wanted);
  // Given names still give way to a header that has most of them.
  if (options.columns.empty() ? named.matches > 0 : 2 * named.matches > wanted.size()) {
    return with_header(named, sample, file);
  }
  const Header shaped = header_by_shape(readings, options.columns.size());
  return options.columns.empty() ? with_header(shaped, sample, file)
                                 : without_header(shaped, file, options, requests);
}

}  // namespace sparseloom::training
