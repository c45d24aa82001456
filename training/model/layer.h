// What a layer is made of. A layer is a function that reads its settings, makes its parameters and
// returns its forward function; see layers/bias.cpp for a short one.
#pragma once

#include <ATen/ATen.h>
#include <sparseloom/ops.h>

#include <functional>

#include "training/config/node.h"
#include "training/data/batch.h"
#include "training/data/schema.h"
#include "training/model/parameters.h"

namespace sparseloom::training {

enum class Kind {
  kDense,   ///< `[rows, heads?, width]`
  kSparse,  ///< a matrix, whose values may have heads
  kBag,     ///< a dense row for each id, and the `examples x ids` matrix of their weights
};

/// What flows between layers.
struct Value {
  at::Tensor dense;
  std::optional<CSR> sparse;
  /// Of a log's "history", whose matrix does not show the order of the items.
  std::shared_ptr<const LogBatch> log;

  Value() = default;
  Value(at::Tensor tensor) : dense(std::move(tensor)) {}
  Value(CSR matrix) : sparse(std::move(matrix)) {}
  Value(at::Tensor rows, CSR members) : dense(std::move(rows)), sparse(std::move(members)) {}

  Kind kind() const {
    return !sparse ? Kind::kDense : dense.defined() ? Kind::kBag : Kind::kSparse;
  }
  /// As in "[rows, 8, 16]".
  std::string shape() const;

  /// Applies `function` to the dense rows if there are any, and otherwise to the stored values.
  Value map(c10::function_ref<at::Tensor(const at::Tensor&)> function) const;
};

using Values = std::vector<Value>;
using Forward = std::function<Value(const Values& inputs, bool training)>;

/// A layer's entry in the config, with placeholders for its inputs.
class LayerBuilder {
 public:
  static constexpr int64_t kMaxWidth = 1 << 16;

  LayerBuilder(Node config, Values inputs, const Schema& schema, Parameters& parameters)
      : config_(std::move(config)),
        inputs_(std::move(inputs)),
        schema_(schema),
        parameters_(parameters) {}

  Node operator[](std::string_view key) const { return config_[key]; }
  const Values& inputs() const { return inputs_; }
  const Schema& schema() const { return schema_; }

  /// These refuse other inputs than the given ones.
  void takes(const std::vector<Kind>& kinds) const;
  void takes_one() const;
  /// One input with dense rows, whose width this returns.
  int64_t takes_rows() const;
  void takes_dense(size_t at_least) const;
  void takes_equal_shapes() const;

  /// A positive integer, or "classes" for the number of the label's classes.
  int64_t width(const Node& setting) const;

  Parameter parameter(const std::string& name, at::IntArrayRef sizes, double value);
  /// Glorot's uniform distribution for a map from `sizes.back()` numbers to `outputs` numbers.
  Parameter random_parameter(const std::string& name, at::IntArrayRef sizes, int64_t outputs);
  /// State that is saved with the model but has no gradient.
  at::Tensor buffer(const std::string& name, at::IntArrayRef sizes, double value);

  /// The numbers that the layer's maps give for each row.
  int64_t outputs() const { return outputs_; }

  /// Throws an error that lists the inputs with their shapes.
  [[noreturn]] void refuse_inputs(const std::string& reason) const;

 private:
  at::Tensor allocate(at::IntArrayRef sizes, c10::function_ref<void(const at::Tensor&)> fill) const;
  std::string qualified(const std::string& name) const;

  Node config_;
  Values inputs_;
  const Schema& schema_;
  Parameters& parameters_;
  int64_t outputs_ = 0;
};

/// A probability below 1; 0 if absent.
double read_dropout(const Node& rate);
at::Tensor apply_dropout(const at::Tensor& x, double rate, bool training);

/// A constant of this type adds a layer to the registry.
struct LayerType {
  /// `keys` are the settings beside "name", "type" and "inputs".
  LayerType(const std::string& name, Forward (*build)(LayerBuilder&), Node::Names keys = {});

  static const LayerType& named(const Node& name);

  Forward (*build)(LayerBuilder&);
  Node::Names keys;
};

}  // namespace sparseloom::training
