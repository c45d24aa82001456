#include "training/data/init/profile.h"

#include "training/data/hash.h"
#include "training/data/prefetcher.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kMaxRows = 5'000'000;
constexpr int32_t kMaxValues = 100'000;
constexpr int64_t kSampleRows = 50'000;

/// `slots` holds each row's place in the sample, which may lie past its end.
void observe(const Block& block, const TextColumn& text, const MissingValues& missing,
             const std::vector<int64_t>& slots, int64_t first_row, ColumnProfile& column) {
  const auto source = std::make_shared<const Source>(block.source);
  column.is_list |= text.is_list;
  for (size_t row = 0; row < slots.size(); ++row) {
    const std::string_view value = missing.id(text.cells[row]);
    int32_t index = Vocabulary::kUnknown;
    if (value.empty()) {
      ++column.missing;
      if (column.missing_spelling.empty()) {
        column.missing_spelling = text.cells[row];
      }
    } else {
      index =
          column.values.size() < kMaxValues ? column.values.add(value) : column.values.find(value);
    }
    if (index != Vocabulary::kUnknown) {
      if (index == std::ssize(column.counts)) {
        column.counts.push_back(0);
        column.first_lines.emplace_back(source, block.lines[row]);
      }
      ++column.counts[index];
      ++column.counted;
    }
    // A shuffle while the sample grows, and reservoir sampling after that.
    if (first_row + static_cast<int64_t>(row) < kSampleRows) {
      column.sample.push_back(index);
      std::swap(column.sample.back(), column.sample[slots[row]]);
    } else if (slots[row] < kSampleRows) {
      column.sample[slots[row]] = index;
    }
  }
}

}  // namespace

std::string ColumnProfile::describe(int32_t value) const {
  const auto& [source, line] = first_lines[value];
  return concat(source->at(line), ", column ", quote(name), ": ", quote(values[value]));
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
  while (std::optional<Block> block = blocks.next()) {
    if (profile.rows >= kMaxRows) {
      note(concat("the config is based on the first ", profile.rows, " rows"));
      break;
    }
    spelling.clear_missing_in(*block);
    std::vector<int64_t> slots(block->size());
    const int64_t first_row = profile.rows;
    for (int64_t& slot : slots) {
      slot = static_cast<int64_t>(random.below(++profile.rows));
    }
    for (size_t i = 0; i < requests.size(); ++i) {
      observe(*block, block->columns[i], spelling.missing, slots, first_row, profile.columns[i]);
    }
  }
  return profile;
}

}  // namespace sparseloom::training
