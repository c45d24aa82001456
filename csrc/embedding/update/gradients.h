// What backward has collected for a module's tables, until it is applied.
//
// Torch's tools for gradients (zero_grad, GradScaler, clipping) see only the module's variable. So
// its gradient holds a tiny known number while anything is collected, or infinity after an
// overflow. Whatever factor that number has gained since is passed on to the collected gradients.
#pragma once

#include <atomic>
#include <mutex>

#include "csrc/embedding/update/background.h"

namespace sparseloom {

/// One feature of one backward pass.
struct Piece {
  Entries entries;
  at::Tensor values;  // [bags, dim]
};
using Pieces = std::vector<Piece>;

/// The p-norm of a table's gradient, after merging the entries of each row.
at::Tensor merged_norm(const Table& table, const Pieces& pieces, double p,
                       const Groups* groups = nullptr);

/// Leaves each table that has pieces with one, which has an entry for each distinct id. It waits
/// for a GPU once. `background` may have the groups.
void merge_pieces(std::span<const Table> tables, std::span<Pieces> by_table,
                  BackgroundWork* background = nullptr);

/// Gives a piece the device and the math type that its table now has.
void move_to_table(Piece& piece, const Table& table);

/// One step of each table that has pieces. `device` is the module's.
void update_tables(std::span<Table> tables, std::vector<Pieces> by_table, at::Device device,
                   BackgroundWork* background = nullptr);

class Gradients {
 public:
  /// For a caller who applies the gradients itself.
  struct Handover {
    std::vector<std::optional<Piece>> by_table;  // merged
    bool overflowed = false;
    double factor = 0;  // that those of earlier handovers have gained since the latest one
  };

  explicit Gradients(std::span<Table> tables) : tables_(tables), by_table_(tables.size()) {}

  /// Takes one backward pass. `upstream` has a gradient, maybe undefined, for each lookup.
  void collect(const at::Tensor& variable, const Batch& batch,
               std::span<const at::Tensor> upstream);
  void apply(const at::Tensor& variable);
  void clear(const at::Tensor& variable);
  void scale(const at::Tensor& variable, const at::Tensor& factor);
  void clamp(const at::Tensor& variable, optim::Interval range);
  /// After the tables have changed device or dtype.
  void move_to_tables(const at::Tensor& variable);
  /// The p-norm of each table's merged rows, on the variable's device.
  std::vector<at::Tensor> norms(const at::Tensor& variable, double p);

  /// Gives up what was collected since the last handover, divided by `divisor`, but goes on
  /// following the variable.
  Handover hand_over(const at::Tensor& variable, int64_t divisor);
  /// Ignores what has happened to the variable's gradient since `collect`, unless it overflowed.
  void reset_variable(const at::Tensor& variable);

  bool is_empty() const { return passes_ == 0; }

  /// Until this is called, `collect` refuses to go on for long, as nothing may ever apply it.
  void expect_updates() { expects_updates_ = true; }
  /// The loop has gone on to its next step without applying what was collected.
  void note_passed_over();
  /// A backward pass has returned the variable's gradient to its caller, and so collected nothing.
  void note_returned() { was_returned_ = true; }
  /// Refuses a step in which a gradient that was returned stands in for collected ones.
  void begin_step(const at::Tensor& variable);

 private:
  void refuse_neglect();
  void refuse_endless_growth() const;
  /// Makes `probe`, the variable's gradient, infinite if they overflow.
  void copy_pieces(const at::Tensor& probe, const Batch& batch,
                   std::span<const at::Tensor> upstream);
  /// Whether the probe may have gained a factor. If it is known to be gone, so are the pieces.
  bool may_be_rescaled(const at::Tensor& variable);
  void rescale(const at::Tensor& variable, const at::Tensor& probe,
               std::span<const Pieces> by_table, Fault* fault) const;
  void follow_variable(const at::Tensor& variable);
  const Groups* groups_of(size_t table) const;
  void forget();

  std::span<Table> tables_;
  std::mutex mutex_;
  std::vector<Pieces> by_table_;
  std::shared_ptr<BackgroundWork> background_;  // of the only pass so far, if it had any
  at::Tensor factor_since_handover_;            // undefined if there was none, or it was dropped
  int64_t passes_ = 0;
  int64_t variable_version_ = 0;  // at the latest pass
  int64_t missed_steps_ = 0;
  bool was_passed_over_ = false;  // since the latest pass
  std::atomic<bool> was_returned_ = false;
  std::atomic<bool> expects_updates_ = false;
};

}  // namespace sparseloom
