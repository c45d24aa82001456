#include "training/init/profile.h"

#include <algorithm>

#include "training/data/prefetcher.h"
#include "training/data/values/ids.h"
#include "training/io/storage/hash.h"
#include "training/io/values/date.h"
#include "training/io/values/number.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kMaxRows = 5'000'000;
constexpr int64_t kMostLateStrays = 100;

/// For each column. A wide table gets less, so that the whole stays under a gigabyte or so.
struct Limits {
  explicit Limits(int64_t columns)
      : values(std::clamp<int64_t>(10'000'000 / columns, 1000, 100'000)),
        sampled_rows(std::clamp<int64_t>(50'000'000 / columns, 1000, 50'000)) {}

  int64_t values;
  int64_t sampled_rows;
};

void follow_order(std::string_view value, ColumnProfile& column) {
  if (!column.is_rising && column.breaks > ColumnProfile::kMostBreaks) {
    return;
  }
  std::optional<double> number = parse_number(value, /*decimal_comma=*/false);
  if (const std::optional<Moment> date = number ? std::nullopt : parse_date(value, false)) {
    number = seconds_of(*date);
  }
  const bool is_first = std::isnan(column.latest);
  column.is_rising = column.is_rising && number && (is_first || *number >= column.latest);
  column.breaks += number && (is_first || *number == column.latest + 1) ? 0 : 1;
  column.latest = number.value_or(column.latest);
}

/// Its index in the column's values, or kUncounted.
int32_t count_value(std::string_view value, bool is_text, const Limits& limits,
                    ColumnProfile& column) {
  if (column.values.size() < limits.values) {
    const int32_t index = column.values.add(value);
    for (const Quantity kind : {Quantity::kDate, Quantity::kNumber}) {
      if (column.values.size() == limits.values &&
          column.share([&](auto text) { return could_be(kind, text); }) > 0.9) {
        column.usual_kind = kind;
      }
    }
    return index;
  }
  if (const int32_t index = column.values.find(value); index != Vocabulary::kUnknown) {
    return index;
  }
  const bool is_stray = is_text && column.usual_kind && !could_be(*column.usual_kind, value) &&
                        column.values.size() < limits.values + kMostLateStrays;
  return is_stray ? column.values.add(value) : ColumnProfile::kUncounted;
}

/// `slots` holds each row's place in the sample, which may lie past its end.
void observe(const Block& block, size_t position, const Spelling& spelling, const Limits& limits,
             const std::vector<int64_t>& slots, int64_t first_row, ColumnProfile& column) {
  const auto source = std::make_shared<const Source>(block.source);
  const MissingValues& missing = position == 0 ? spelling.missing_ids : spelling.missing;
  Ids ids(spelling, block.separator);
  const std::vector<Cell>& cells = block.columns[position].cells;
  column.is_list |= block.columns[position].is_list;
  for (size_t row = 0; row < slots.size(); ++row) {
    const Cell cell = cells.empty() ? Cell() : cells[row];
    const std::string_view value = ids.of(cell);
    column.has_float_elements |=
        cell.is_list() && std::ranges::count(cell.elements(), Cell::Type::kReal, &Cell::type) > 0;
    int32_t index = ColumnProfile::kMissing;
    if (missing.contains(value)) {
      ++column.missing;
      column.missing_spellings.emplace(value);
    } else {
      follow_order(value, column);
      index = count_value(value, cell.is_text(), limits, column);
    }
    if (index >= 0) {
      if (index == std::ssize(column.counts)) {
        column.counts.push_back(0);
        column.first_lines.emplace_back(source, block.lines[row]);
      }
      ++column.counts[index];
      ++column.counted;
    }
    // A shuffle while the sample grows, and reservoir sampling after that.
    if (first_row + static_cast<int64_t>(row) < limits.sampled_rows) {
      column.sample.push_back(index);
      std::swap(column.sample.back(), column.sample[slots[row]]);
    } else if (slots[row] < limits.sampled_rows) {
      column.sample[slots[row]] = index;
    }
  }
}

}  // namespace

std::string ColumnProfile::describe(int32_t value) const {
  const auto& [source, line] = first_lines[value];
  return concat(source->at(line), ", column ", quote(name), ": ", quote(values[value]));
}

Header read_header(const std::string& path, FileOptions options,
                   const std::vector<ColumnRequest>& known) {
  options.wants_every_name = true;
  Header header{path, TableReader(path, options, known).names()};
  if (header.names.size() > kMaxColumns) {
    throw UserError(path, ": has more than the limit of ", kMaxColumns, " columns");
  }
  return header;
}

Profile profile_columns(const std::string& path, const FileOptions& options,
                        const Spelling& spelling, const std::vector<ColumnRequest>& requests) {
  Profile profile;
  for (const ColumnRequest& request : requests) {
    profile.columns.push_back({request.name});
  }
  TableReader reader({path}, options, requests);
  Prefetcher<Block> blocks([&] { return reader.next(); });
  Random random(0);
  const Limits limits(std::ssize(requests));
  while (std::optional<Block> block = blocks.next()) {
    if (profile.rows >= kMaxRows) {
      note(concat("the config is based on the first ", profile.rows, " rows"));
      profile.has_all_rows = false;
      break;
    }
    clear_missing_in(spelling, *block);
    std::vector<int64_t> slots(block->size());
    const int64_t first_row = profile.rows;
    for (int64_t& slot : slots) {
      slot = static_cast<int64_t>(random.below(++profile.rows));
    }
    for (size_t i = 0; i < requests.size(); ++i) {
      observe(*block, i, spelling, limits, slots, first_row, profile.columns[i]);
    }
  }
  return profile;
}

}  // namespace sparseloom::training
