// Batches of a log's users, to be scored or served, and of its items.
#pragma once

#include "training/data/batch.h"
#include "training/data/encoding.h"
#include "training/data/options.h"

namespace sparseloom::training {

using BatchSource = std::function<std::optional<Batch>()>;

/// A query for each user with rows in the split, whose history is the rows before them.
BatchSource held_out_batches(const std::shared_ptr<const Encoding>& encoding, Split split,
                             const StreamOptions& options);

/// With labels, a query for each user of the file, who wants its items; else one for each row.
BatchSource file_batches(const std::shared_ptr<const Encoding>& encoding, const Input& input,
                         const ReadOptions& options);

BatchSource item_batches(const std::shared_ptr<const Encoding>& encoding, bool pinned);

}  // namespace sparseloom::training
