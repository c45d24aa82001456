// From the cells of a log to clicks.
#pragma once

#include "training/data/log/click_file.h"
#include "training/data/parser.h"

namespace sparseloom::training {

/// Numbers the users and items of one or more files, and keeps their rows.
struct ClickReader {
  const DataSpec& spec;
  QuantityReader quantities;
  ClickFile clicks;
  Vocabulary users = {};
  Vocabulary items = {};
  bool marks_valid_rows = false;  ///< in the split column

  /// A row has the given split, unless the role lets the split column say otherwise. Only a new
  /// file may lack the time column.
  void read(const Input& input, FileRole role, Split split, const std::string& encoding = "");
};

/// Puts a user's clicks in order of time, where they have one. Equal times keep their order
/// within a split.
void sort_by_time(std::vector<Click>& clicks);

/// With `only`, a file that has the split column gives the rows of that split. Without, a new file
/// is a history, and gives the rows that the log lacks.
FurtherRows read_further_rows(const Encoding& encoding, const Log& log, const Input& input,
                              FileRole role, std::optional<Split> only,
                              const std::string& text_encoding,
                              const std::filesystem::path& folder);

/// Refuses rows to be scored that are earlier than a row of the same user's history.
void check_are_later(const FurtherRows& rows, const Log& log, const std::string& origin);

}  // namespace sparseloom::training
