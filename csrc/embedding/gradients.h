// What backward has collected for a module's tables, until it is applied.
//
// Torch's tools for gradients (zero_grad, GradScaler, clipping) see only the module's variable. So
// its gradient holds a tiny known number while anything is collected, or infinity after an
// overflow. Whatever factor that number has gained since is passed on to the collected gradients.
#pragma once

#include <sparseloom/embedding/batch.h>

#include <mutex>

namespace sparseloom {

class Gradients {
 public:
  explicit Gradients(std::span<Table> tables) : tables_(tables), by_table_(tables.size()) {}

  /// Takes one backward pass. `upstream` has a gradient, maybe undefined, for each lookup.
  void collect(const at::Tensor& variable, const Batch& batch,
               std::span<const at::Tensor> upstream);
  void apply(const at::Tensor& variable);
  void clear(const at::Tensor& variable);
  /// The p-norm of each table's merged rows, on the variable's device.
  std::vector<at::Tensor> norms(const at::Tensor& variable, double p);

  bool is_empty() const { return passes_ == 0; }
  void expect_cleared(bool expected) { expects_cleared_ = expected; }

 private:
  /// One feature of one backward pass.
  struct Piece {
    Entries entries;
    at::Tensor values;  // [bags, dim]
  };
  using Pieces = std::vector<Piece>;

  /// Returns whether they overflowed, on the variable's device.
  at::Tensor copy_pieces(const at::Tensor& variable, const Batch& batch,
                         std::span<const at::Tensor> upstream);
  void follow_variable(const at::Tensor& variable);
  void update_tables(const at::Tensor& variable, std::vector<Pieces> by_table,
                     BackgroundGroups* groups);
  /// One entry for each distinct id. Unless `is_exact`, a GPU pads with zeros and does not wait.
  Piece merged(size_t table, bool is_exact) const;
  void forget();

  std::span<Table> tables_;
  std::mutex mutex_;
  std::vector<Pieces> by_table_;
  std::shared_ptr<BackgroundGroups> groups_;  // of the only pass so far, if it had any
  int64_t passes_ = 0;
  int64_t variable_version_ = 0;  // at the latest pass
  int64_t times_cleared_ = 0;     // since the last update
  bool expects_cleared_ = false;
};

}  // namespace sparseloom
