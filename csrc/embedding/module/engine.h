// What is behind an Embedding module: the way of a batch from its ids to its activations.
#pragma once

#include <deque>

#include "csrc/core/streams.h"
#include "csrc/embedding/module/schema.h"
#include "csrc/embedding/sharding/shards.h"
#include "csrc/embedding/table/table_lock.h"
#include "csrc/embedding/update/gradients.h"

namespace sparseloom {

struct PendingLookup {
  std::weak_ptr<const EmbeddingEngine> engine;
  int64_t moves;
  std::optional<Request> request;  // until it is looked up
  StreamMark prepared;
};

/// The autograd graph refers to this, but does not keep it alive. Its caller holds `lock`.
class C10_HIDDEN EmbeddingEngine : public std::enable_shared_from_this<EmbeddingEngine> {
 public:
  EmbeddingEngine(Schema schema, const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                  const EmbeddingOptions& options);
  /// Copies the tables, but no enqueued batches or collected gradients.
  EmbeddingEngine(const EmbeddingEngine& other);
  EmbeddingEngine& operator=(const EmbeddingEngine&) = delete;

  Table& table(const std::string& name);
  /// Refuses a sharded table.
  const Table& whole_table(const std::string& name);

  NamedTensors forward(const Features& inputs, bool is_training);
  PendingLookup prefetch(const Features& inputs, bool is_training) const;
  NamedTensors finish(PendingLookup& pending, bool is_training);
  void enqueue(const Features& inputs, bool is_training);
  NamedTensors dequeue(bool is_training);
  void clear_queue();

  /// Gives new seeds and initial values to the tables that are not mapped.
  void restart();

  /// Without shards or gradients, no rank needs the others, so one may evaluate alone.
  bool looks_up_together(bool is_training) const;

  const at::Tensor& variable() const { return variable_; }
  void set_variable(const at::Tensor& variable);
  /// To or from the meta device, this replaces the variable. `will_load` is as for `Table::to`.
  void move(std::optional<at::Device> device, std::optional<at::ScalarType> dtype,
            bool will_load = false);
  /// How many moves there have been. Each outdates the batches before it.
  int64_t moves() const { return moves_; }

  const std::unique_ptr<Shards> shards;  // null without a process group
  std::vector<Table> tables;
  Gradients gradients;
  TableLock lock;

 private:
  bool records(bool is_training) const;
  Request request(const Features& inputs, RowsNeeded needed, bool is_training) const;
  Batch prepare(const Features& inputs, RowsNeeded needed) const;
  NamedTensors activations_of(Request request, bool is_training);
  /// Ties the activations of the tables that train to the variable.
  void record(const Batch& batch, std::vector<at::Tensor>& activations);
  void guard_variable();
  /// The variable's gradient carries clipping factors, so it is as precise as the tables.
  at::ScalarType variable_dtype() const;

  std::map<std::string, Feature> features_;
  std::mutex queue_mutex_;
  std::deque<PendingLookup> queue_;
  int64_t queue_depth_;
  at::Tensor variable_;
  std::mutex hooks_mutex_;
  std::optional<at::ScalarType> activation_dtype_;
  int64_t moves_ = 0;
};

}  // namespace sparseloom
