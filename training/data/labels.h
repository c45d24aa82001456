// What the cells of label and split columns mean.
#pragma once

#include "training/data/rows.h"
#include "training/data/spec.h"
#include "training/data/vocabulary.h"

namespace sparseloom::training {

inline constexpr int32_t kMaxClasses = 1'000'000;

/// The one spelling of a class: "3" for "3.0", and for a binary label "1" for "Yes".
std::string_view class_name(std::string_view cell, Task task, const MissingValues& missing);

/// The split that a cell of a split column names; kNoSplit for "none".
std::optional<Split> parse_split(std::string_view cell);

/// The classes that occur, given how often each of `seen` does. They are sorted, or for a binary
/// label are the negative and then the positive.
Vocabulary choose_classes(const Vocabulary& seen, const std::vector<int64_t>& counts,
                          const DataSpec& spec);

}  // namespace sparseloom::training
