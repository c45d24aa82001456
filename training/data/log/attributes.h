// The features of a log's users and items.
#pragma once

#include "training/data/learner.h"

namespace sparseloom::training {

/// The ids in a side's files of attributes, in order. Refuses an empty one, or a second row of one.
Vocabulary listed_ids(const DataSpec& spec, Side side);

/// Parses the features of one side. One that the files do not list has only its id.
class Attributes {
 public:
  /// The party has its ids and counts. Shows the rows to the learner.
  Attributes(const Encoding& encoding, Side side, const Party& party, const Vocabulary& listed,
             Sightings& sightings, Learner& learner);

  /// Once the learner has finished, gives the party the rest.
  void encode(const Encoding& encoding, const Learner& learner, Party& party) &&;

 private:
  Side side_;
  int32_t listed_;
  std::vector<int32_t> order_;  // the party's number for each row of the blocks
  std::vector<Rows> blocks_;
};

}  // namespace sparseloom::training
