// The `preview` command: the rows as the model will see them.
#pragma once

#include <ostream>

#include "training/data/dataset.h"

namespace sparseloom::training {

/// One JSON object for each of the first `limit` rows of every split; for a graph, for each of the
/// first `limit` nodes and edges; for a log, for each of the first `limit` users and items.
void preview_rows(const Dataset& dataset, int64_t limit, std::ostream& out);

}  // namespace sparseloom::training
