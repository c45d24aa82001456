// What the cells of label and split columns mean.
#pragma once

#include "training/data/rows.h"
#include "training/data/spec.h"
#include "training/data/vocabulary.h"

namespace sparseloom::training {

inline constexpr int32_t kMaxClasses = 1'000'000;

/// Numbers the classes of a label as their ids are met. Each id is a class of its own, except that
/// a binary label may spell yes and no in several ways: "Yes", "TRUE" and 1 are one class. "F" and
/// "N" never are.
class ClassFinder {
 public:
  explicit ClassFinder(Task task) : is_binary_(task != Task::kMulticlass) {}

  int32_t add(std::string_view id);
  /// The first spelling of each, but "1" and "0" for the plain words of a binary label.
  const Vocabulary& classes() const { return classes_; }

 private:
  bool is_binary_;
  Vocabulary classes_;
  Vocabulary spellings_;
  std::vector<int32_t> class_of_spelling_;
  std::vector<int32_t> answers_;  // the spellings that are a kind of yes or no
};

/// The class of an id among those of training, or Vocabulary::kUnknown.
int32_t find_class(const Vocabulary& classes, std::string_view id, Task task);

/// The split that a cell of a split column names; kNoSplit for "none".
std::optional<Split> parse_split(std::string_view cell);

/// The classes that occur, given how often each of `seen` does. They are sorted, or for a binary
/// label are the negative and then the positive.
Vocabulary choose_classes(const Vocabulary& seen, const std::vector<int64_t>& counts,
                          const DataSpec& spec);

}  // namespace sparseloom::training
