// What one pass over a file shows about its columns.
#pragma once

#include "training/data/files/table.h"
#include "training/data/values/quantities.h"
#include "training/data/vocabulary.h"

namespace sparseloom::training {

struct ColumnProfile {
  std::string name;
  bool is_list = false;
  int64_t missing = 0;
  std::string missing_spelling;  ///< the first that is not empty
  /// The distinct values that are not missing, up to a limit, how often each occurs, and where
  /// first.
  Vocabulary values;
  std::vector<int64_t> counts;
  std::vector<std::pair<std::shared_ptr<const Source>, int64_t>> first_lines;
  int64_t counted = 0;  ///< the sum of the counts
  /// The value's index in each sampled row; kUnknown if missing or past the limit.
  std::vector<int32_t> sample;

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
  std::vector<ColumnProfile> columns;  ///< their samples are of the same rows, in random order
};

Profile profile_columns(const std::string& path, const FileOptions& options,
                        const Spelling& spelling, const std::vector<ColumnRequest>& requests);

}  // namespace sparseloom::training
