// Holding out fractions of the training files.
#pragma once

#include <cmath>

#include "training/data/parser.h"
#include "training/io/storage/hash.h"

namespace sparseloom::training {

/// Sees all rows through count(), then all again, in the same order, through assign(). A copy made
/// before the first assign() repeats the same choices.
class Splitter {
 public:
  explicit Splitter(const DataSpec& spec) : spec_(&spec), random_(spec.seed) {}

  /// If not, rows have their splits from the start.
  bool holds_out_rows() const;
  void count(const Rows& rows);
  /// Works out the sizes of the splits.
  void plan();
  /// Moves some of the rows that are marked kTrain to the other splits.
  void assign(Rows& rows);

 private:
  bool is_ordered() const { return spec_->split_by_time || spec_->split_by_group; }
  double time_of(const Rows& rows, int64_t row) const;

  const DataSpec* spec_;
  Random random_;
  std::array<int64_t, 4> marked_ = {};
  std::array<int64_t, 3> left_ = {};  ///< rows still to be given to each split
  std::vector<double> times_;
  std::array<double, 3> first_time_ = {-INFINITY, INFINITY, INFINITY};
};

/// Parsed rows with their splits. Those of the training files get the ones that they had in
/// training, which takes a pass of its own.
class SplitRows {
 public:
  SplitRows(const Encoding& encoding, const Input& input, const ParseOptions& options);

  std::optional<Rows> next();
  RowParser& parser() { return *parser_; }

 private:
  std::optional<Splitter> splitter_;
  std::optional<RowParser> parser_;
};

}  // namespace sparseloom::training
