#pragma once

#include <ATen/core/Tensor.h>
#include <sparseloom/combiner.h>
#include <sparseloom/detail/macros.h>
#include <sparseloom/optim.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace SPARSELOOM_API sparseloom {

/// From "sum", "mean" or "sqrtn".
Combiner combiner_named(std::string_view name);

/// How rows start. A row's values depend only on the table's seed and on the row's id.
struct Initializer {
  enum class Kind { TruncatedNormal, Normal, Uniform, Constant };

  Kind kind = Kind::TruncatedNormal;  // which is cut at two sigma
  double mean = 0;                    // also the constant
  std::optional<double> scale;        // sigma, or half of the uniform range; 1 / sqrt(dim) if unset

  /// From "truncated_normal", "normal", "uniform" or "constant".
  static Kind kind_named(std::string_view name);
};

/// Gives each 64-bit id a row of its own. An id reads as zeros until `apply_gradients` admits it.
struct DynamicConfig {
  int64_t admit_after = 1;          // sightings
  std::optional<int64_t> capacity;  // rows, beyond which the least recently used is evicted
};

/// Host memory that the caller provides for one of a table's tensors, such as a mapped file.
struct TableMemory {
  at::Tensor tensor;
  bool is_initialized = false;
};

/// `name` is the last part of the tensor's name in `state()`, such as "weight".
using TableAllocator = std::function<TableMemory(const std::string& name, at::IntArrayRef sizes,
                                                 at::ScalarType dtype)>;

/// Where a table lives among the ranks of a process group.
enum class Placement {
  Auto,        // as the planner chooses
  Replicated,  // a copy on every rank
  Whole,       // on one rank
  Rows,        // a range of rows on each rank; for a dynamic table, a range of the ids' hashes
};

/// From "auto", "replicated", "whole" or "rows".
Placement placement_named(std::string_view name);

struct TableConfig {
  int64_t vocabulary_size = 0;  // for a dynamic table, only the rows to reserve
  int64_t dim = 0;
  Combiner combiner = Combiner::Mean;
  std::string name;  // "table_0", "table_1" and so on if empty
  Initializer initializer;
  std::optional<optim::Optimizer> optimizer;  // overrides the module's
  at::ScalarType dtype = at::kFloat;          // 16-bit tables round stochastically and give float32
  bool frozen = false;
  std::optional<int64_t> padding_id;  // any integer; it reads as zeros and is left out of its bag
  bool hashed = false;                // any 64-bit id is hashed to one of the rows
  std::optional<DynamicConfig> dynamic;
  bool on_host = false;      // stays in host memory when the module moves to another device
  TableAllocator allocator;  // implies `on_host`
  at::Tensor pretrained;     // [vocabulary_size, dim], copied in place of the initializer's values
  // These matter only with a process group.
  Placement placement = Placement::Auto;
  std::optional<int64_t> rank;  // of a whole table; the planner chooses if unset
};

struct FeatureConfig {
  std::shared_ptr<const TableConfig> table;  // features that hold one pointer share the table
  int64_t max_sequence_length = 0;           // if positive, gives [batch, length, dim]
  bool pooled = true;                        // otherwise gives one row for each id, [ids, dim]
  double ids_per_batch = 1024;               // on one rank, roughly; a hint for the planner
};

}  // namespace SPARSELOOM_API sparseloom
