// From Arrow's arrays to cells.
#pragma once

#include <arrow/type_fwd.h>

#include <vector>

#include "training/io/values/cell.h"

namespace sparseloom::training {

/// What cells view: the arrays themselves, and what had to be made from them.
struct ArrayStorage {
  std::vector<std::shared_ptr<arrow::Array>> arrays;
  Arena arena;
};

/// `what` names the column in messages. `as_text` is that of ColumnRequest.
std::vector<Cell> cells_of(const std::shared_ptr<arrow::Array>& values, bool as_text,
                           const std::string& what, ArrayStorage& storage);

}  // namespace sparseloom::training
