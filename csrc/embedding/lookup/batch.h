// One call's ids, from their check to their lookup.
#pragma once

#include <sparseloom/bags.h>

#include "csrc/embedding/lookup/intake.h"

namespace sparseloom {

struct Feature {
  std::string name;
  size_t table;
  int64_t max_sequence_length;
  bool pooled;
};

/// When a batch's rows are read for the last time.
enum class RowsNeeded {
  AtOnce,      // before the call returns, so they may be the caller's own ids
  Later,       // in backward, or by a later call
  Background,  // later, and they may be left for `BackgroundWork` to fill in
};

/// Turns one feature's ids into rows, on the CPU.
struct Resolution {
  /// With `may_borrow`, ids that are rows as they stand are only checked.
  Resolution(const Table& table, at::Tensor ids, bool may_borrow = false);
  void run(std::string_view op) const;

  at::Tensor ids;  // contiguous
  at::Tensor rows;
  ResolveArgs args;
};

/// One feature's input, checked. What outlasts the call is copied, so the caller may reuse its own.
struct Lookup {
  /// On a GPU, the entries are there once `intake` is launched.
  Lookup(const Feature& feature, const Table& table, const Bags& bags, RowsNeeded needed,
         Intake& intake);

  /// The feature's activations, from the `rows_shape` tensor that the kernel gave.
  at::Tensor finish(const at::Tensor& rows, Combiner combiner) const;

  std::string name;
  size_t table;
  Entries entries;
  at::DimVector rows_shape;
  /// Weights that need a gradient. The kernel then only gathers, and `finish` pools in plain ops.
  std::optional<Bags> differentiable;
  std::optional<Resolution> pending_hash;

 private:
  void take_in_on_cpu(const std::string& op, const Table& source, const Bags& bags, bool may_borrow,
                      bool may_wait);
  void gather_sequences(int64_t length);
};

/// Lookups that run as one kernel on each device. Their tensors must live until then.
class LookupJobs {
 public:
  /// `out` has the math type of `rows`, which is `[rows, dim]`.
  void add(const BagsView& bags, Combiner combiner, const at::Tensor& rows, const at::Tensor& out);
  void launch() const;

 private:
  std::unordered_map<at::Device, std::vector<LookupJob>> by_device_;
};

/// What a lookup reads in place of a sharded table.
struct Fetched {
  at::Tensor rows;  // [distinct, dim], from their owners
  Entries entries;  // in those
};

/// The results are fresh tensors, in the order of `lookups`. If any table is sharded, `fetched`
/// has an element for each lookup.
std::vector<at::Tensor> look_up(std::span<const Table> tables, std::span<Lookup> lookups,
                                std::span<const Fetched> fetched);

class BackgroundWork;

struct Batch {
  std::vector<Lookup> lookups;
  std::shared_ptr<BackgroundWork> background;  // null unless the batch was enqueued
};

}  // namespace sparseloom
