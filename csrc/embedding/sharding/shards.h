// What a process group adds to the embedding engine. Each rank's `Table` holds its own rows.
//
//   lookup   a roll call with counts, the distinct keys to their owners, and their rows back.
//            The asking rank pools them with the usual kernel.
//   update   a roll call with counts, and each rank's merged gradients to their owners, who run
//            the usual update. A replicated table's go to everyone, who sums them in rank order.
#pragma once

#include <sparseloom/embedding.h>

#include "csrc/embedding/sharding/channel.h"
#include "csrc/embedding/sharding/routing.h"
#include "csrc/embedding/update/gradients.h"

namespace sparseloom {

/// A batch whose keys are on their way to their owners.
struct Request {
  Batch batch;
  std::vector<Fetched> fetched;  // for each lookup; `fetch` brings the rows
  std::vector<Route> routes;     // for each table
  Numbers asked;                 // by each rank, how many keys of each table
  std::optional<Parcel> keys;    // that they asked for; nothing if no rank needs any from a shard
  std::function<void()> wait_for_keys;
};

/// Everything here but the accessors is collective, unless it says otherwise.
class Shards {
 public:
  /// Takes what `make_plan` does, and checks that every rank was given the same.
  Shards(const c10::intrusive_ptr<c10d::ProcessGroup>& group, std::span<const TableConfig> configs,
         std::span<const double> lookups);
  /// For a copy of the tables, so without gradients. It does not communicate.
  Shards(const Shards& other);
  Shards& operator=(const Shards&) = delete;

  int64_t rank() const { return channel_.rank(); }
  const Plan& plan() const { return plan_; }
  const Traffic& bytes_sent() const { return sent_; }

  /// Rank 0's seed for each table, from its default generator.
  std::vector<int64_t> draw_seeds();
  std::vector<Table> make_tables(std::vector<TableConfig> configs);

  /// If `prepare` throws on any rank, this throws on all. `device` is the module's.
  Request request(at::Device device, std::span<const Table> tables,
                  c10::function_ref<Batch()> prepare);
  /// Stands in for `request`, which throws on the other ranks.
  void refuse(std::string reason);
  /// Answers the other ranks, and fills in the rows of `request.fetched`.
  void fetch(at::Device device, std::span<const Table> tables, Request& request);

  at::Tensor gradient_norm(std::span<const Table> tables, Gradients& gradients,
                           const at::Tensor& variable, double p);
  void clamp_gradients(std::span<const Table> tables, Gradients& gradients,
                       const at::Tensor& variable, optim::Interval range);
  void apply_gradients(std::span<Table> tables, Gradients& gradients, const at::Tensor& variable);
  /// After the tables have changed device or dtype. It does not communicate.
  void move_to_tables(std::span<const Table> tables);

 private:
  enum class Call : int64_t { Lookup, Norm, Clamp, Update };

  /// What one rank tells another before a call's data. Its size is the same for every call, so that
  /// ranks that are out of step find out.
  struct Header {
    std::vector<int64_t> counts;  // of the keys that follow, for each table
    bool sends_any = false;       // to any rank
    int64_t fault = 0;            // the length of a refusal, or 1 for an overflow
    double factor = 0;            // as in Gradients::Handover
    int64_t settings = 0;         // a hash of what each rank sets for itself, such as the rates
  };

  /// One rank's gradients for this rank's rows of one table.
  struct Delivery {
    int64_t sender;
    size_t table;
    Piece piece;
  };

  std::vector<Header> blank_headers() const;
  std::vector<Header> roll_call(Call call, const std::vector<Header>& to_each);
  /// The first refusal among the headers, if there is one. `reason` is this rank's own.
  std::optional<std::string> share_refusal(const std::vector<Header>& from_each,
                                           const std::string& reason);

  /// Moves what was collected to the inboxes of its owners. Returns the ranks that overflowed.
  std::vector<int64_t> deliver(Call call, std::span<const Table> tables, Gradients& gradients,
                               const at::Tensor& variable);
  void rescale_inbox(const std::vector<Header>& from_each);
  std::vector<Pieces> inbox_by_table() const;

  Channel channel_;
  Plan plan_;
  Traffic sent_;
  std::vector<Delivery> inbox_;  // A norm needs them where their rows are, ahead of the update.
};

}  // namespace sparseloom
