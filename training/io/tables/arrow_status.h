// Arrow's errors while it reads a user's file.
#pragma once

#include <arrow/result.h>

#include "training/config/error.h"

namespace sparseloom::training {

inline void check_read(const arrow::Status& status, const std::string& what) {
  if (!status.ok()) {
    throw UserError("cannot read ", what, ": ", status.message());
  }
}

template <typename T>
T check_read(arrow::Result<T> result, const std::string& what) {
  check_read(result.status(), what);
  return std::move(result).ValueUnsafe();
}

}  // namespace sparseloom::training
