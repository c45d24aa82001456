// Files that only name users or items.
#pragma once

#include "training/data/spec.h"

namespace sparseloom::training {

using Texts = std::vector<std::string>;

/// Some rows of such a file, as `[column][row]`.
struct IdRows {
  std::vector<Texts> ids;
  std::vector<Texts> copied;
};

class IdReader {
 public:
  /// Each of `columns` lists the names that it may have, and the best first. `flag` names the file.
  IdReader(const DataSpec& spec, const Input& input, const std::string& flag,
           const std::vector<Texts>& columns, const Texts& copy_columns,
           const std::string& encoding);

  /// At least one row, and at most `limit`.
  std::optional<IdRows> next(size_t limit = 4096);

 private:
  const DataSpec& spec_;
  size_t id_columns_;
  TableReader reader_;
  std::optional<Block> block_;
  size_t used_ = 0;
};

/// The first of the names that is a column of the file.
std::optional<std::string> column_among(const Texts& names, const DataSpec& spec,
                                        const Input& input, const std::string& encoding);

}  // namespace sparseloom::training
