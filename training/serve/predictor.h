#pragma once

#include "training/model/objectives/retrieval.h"
#include "training/serve/run_folder.h"

namespace sparseloom::training {

/// Rows to run a model on.
struct Request {
  Input data;
  std::string edges;  ///< for a graph; the training edges if empty
  Destination output;
  std::vector<std::string> copy_columns;
  std::string encoding;  ///< that of the training files if empty
  std::string split;     ///< the rows to evaluate; see ReadOptions

  // For lists of items:
  int64_t k = 0;     ///< the loss's own if 0
  Input history;     ///< a log of rows that follow those of the run's
  Input candidates;  ///< the only items to list
  bool includes_seen = false;

  std::string side;  ///< "user" or "item", for vectors; by the file's columns if empty
};

/// The columns to copy, and then `own`, whose names they must not have.
std::vector<OutputColumn> output_columns(const Request& request,
                                         const std::vector<OutputColumn>& own);

/// A run's best model. In one process, any number of threads may use it at once.
class Predictor {
 public:
  static std::unique_ptr<Predictor> open(const RunFolder& folder, const std::string& device);
  /// On several ranks, only a stream can be evaluated.
  Predictor(const Node& config, Encoder encoder, RunFolder folder, at::Device device,
            const Ranks& ranks = {});

  int64_t epoch() const { return epoch_; }

  Evaluation evaluate(const ExampleStream& stream) { return objective_->evaluate(model_, stream); }
  Evaluation evaluate(const Request& request);
  void predict(const Request& request);
  /// The best items for each row's user, and the nearest ones to each row's item.
  void recommend(const Request& request);
  void similar(const Request& request);
  /// A vector for each row's user, item or node.
  void embed(const Request& request);
  void export_table(const std::string& name, const Destination& output, bool as_int8) const;

 private:
  /// Calls `use` on the request's rows. Names the row for which the model gives no number.
  void with_rows(const Request& request, ReadOptions options,
                 c10::function_ref<void(const ExampleStream&)> use) const;
  bool is_training_data(const Input& input) const;
  /// Refuses an output that would replace an input or a part of the run.
  void check_output(const Request& request) const;
  /// Refuses, in the name of `command`, a model that ranks no items or does not know their ids.
  const Retrieval& retrieval_for(const char* command) const;
  /// Of all items, by their own vectors or by those of length 1. It is made once.
  std::shared_ptr<const Ranker> whole_ranker(const Retrieval& retrieval, bool by_cosine);
  /// The same with the request's candidates alone.
  std::shared_ptr<const Ranker> ranker_for(const Retrieval& retrieval, const Request& request,
                                           bool by_cosine);
  /// Calls `use` on the queries of each batch of the request's rows.
  void with_customers(const Retrieval& retrieval, const Request& request, ReadOptions options,
                      c10::function_ref<void(Customers&, Batch&)> use);
  Side side_to_embed(const Retrieval& retrieval, const Request& request) const;
  void embed_items(const Retrieval& retrieval, const Request& request);
  void embed_rows(const Request& request);

  Node config_;
  Node manifest_;  // absent while the run is being trained
  Encoder encoder_;
  RunFolder folder_;
  at::Device device_;
  Model model_;
  std::unique_ptr<Objective> objective_;
  Cells some_predictions_;  // for their type
  int64_t epoch_;
  std::mutex rankers_mutex_;
  std::array<std::shared_ptr<const Ranker>, 2> rankers_;
};

}  // namespace sparseloom::training
