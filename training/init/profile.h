// What one pass over a file shows about its columns.
#pragma once

#include <set>

#include "training/data/values/quantities.h"
#include "training/data/vocabulary.h"
#include "training/io/tables/table.h"

namespace sparseloom::training {

struct ColumnProfile {
  static constexpr int32_t kMissing = -1;
  static constexpr int32_t kUncounted = -2;
  static constexpr int64_t kMostBreaks = 3;

  std::string name;
  bool is_list = false;
  bool has_float_elements = false;  ///< by their type, whole or not
  int64_t missing = 0;
  /// The cells that are missing among numbers, but are ids of their own: "", "NA" and so on.
  std::set<std::string> missing_spellings;
  /// The distinct values that are not missing, up to a limit, how often each occurs, and where
  /// first.
  Vocabulary values;
  std::vector<int64_t> counts;
  std::vector<std::pair<std::shared_ptr<const Source>, int64_t>> first_lines;
  int64_t counted = 0;  ///< the sum of the counts
  /// The value's index in each sampled row, kMissing, or kUncounted if it came past the limit.
  std::vector<int32_t> sample;

  bool is_rising = true;  ///< as numbers or dates, from row to row
  /// How often a row is not the number after that of the row before, up to just past kMostBreaks.
  int64_t breaks = 0;
  double latest = NAN;
  /// Which kind of value the column is made of, once `values` is full; others are still counted.
  std::optional<Quantity> usual_kind;

  /// 'FILE, line N, column "NAME": "VALUE"'.
  std::string describe(int32_t value) const;

  /// The share of the distinct values for which `holds` is true.
  template <typename Holds>
  double share(const Holds& holds) const {
    int32_t count = 0;
    for (int32_t i = 0; i < values.size(); ++i) {
      count += holds(values[i]) ? 1 : 0;
    }
    return values.size() == 0 ? 0 : static_cast<double>(count) / values.size();
  }
};

struct Profile {
  int64_t rows = 0;
  bool has_all_rows = true;
  std::vector<ColumnProfile> columns;  ///< their samples are of the same rows, in random order
};

/// The columns of the first file that is not empty.
struct Header {
  std::string file;
  std::vector<std::string> names;

  /// As the file spells it.
  const std::string& name_of(const std::string& given, const char* flag) const {
    return names[find_columns(names, {{given, flag}}, file)[0].position];
  }
};

Header read_header(const std::string& path, FileOptions options,
                   const std::vector<ColumnRequest>& known);

/// The first request is for the label, or for ids.
Profile profile_columns(const std::string& path, const FileOptions& options,
                        const Spelling& spelling, const std::vector<ColumnRequest>& requests);

}  // namespace sparseloom::training
