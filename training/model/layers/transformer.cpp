#include "training/model/examples.h"
#include "training/model/layers/common.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kMaxBlocks = 64;

/// The matrix that picks these rows. Unlike an index, it has a deterministic gradient on a GPU.
CSR picking(const Pattern& picks, const at::Tensor& rows) {
  return {picks, at::ones({picks.nnz()}, rows.options())};
}

Pattern one_in_each_row(const at::Tensor& columns, int64_t width) {
  return pattern_of({at::arange(columns.size(0) + 1, columns.options()), columns}, width);
}

/// What all blocks share in one forward pass.
struct Sequences {
  Pattern earlier;
  Pattern distances;  ///< the entries of `earlier` by how far back they look
};

class TransformerBlock {
 public:
  TransformerBlock(LayerBuilder& layer, const std::string& name, int64_t width, int64_t heads)
      : heads_(heads),
        rate_(read_dropout(layer["dropout"])),
        attention_rate_(read_dropout(layer["attention_dropout"])),
        attention_norm_(layer, name + "attention_norm.", width),
        mixed_(layer, name + "query_key_value.", width, 3 * width),
        distance_bias_(
            layer.parameter(name + "distance_bias", {layer.schema().sequence_length, heads}, 0)),
        attended_(layer, name + "output.", width, width),
        hidden_norm_(layer, name + "hidden_norm.", width),
        hidden_(layer, name + "hidden.", width, hidden_width(layer, width)),
        change_(layer, name + "change.", hidden_width(layer, width), width) {}

  at::Tensor operator()(at::Tensor x, const Sequences& sequences, bool training) const {
    const auto parts = mixed_(attention_norm_(x)).unflatten(-1, {3, heads_, -1}).unbind(1);
    const at::Tensor table = (*distance_bias_ + recency()).to(parts[0].scalar_type());
    const at::Tensor seen = attention(parts[0], parts[1], parts[2], sequences.earlier, std::nullopt,
                                      matmul(picking(sequences.distances, table), table),
                                      training ? attention_rate_ : 0);
    x = x + apply_dropout(attended_(seen.flatten(1)), rate_, training);
    return x + apply_dropout(change_(hidden_(hidden_norm_(x)).relu_()), rate_, training);
  }

 private:
  static int64_t hidden_width(const LayerBuilder& layer, int64_t width) {
    return layer["hidden"].integer_or(2 * width, 1, LayerBuilder::kMaxWidth);
  }

  /// A bias that favours recent items, in the first head most. What is learned is added to it, so
  /// a distance that training never met still ranks behind the nearer ones.
  at::Tensor recency() const {
    const auto options = distance_bias_->options();
    return at::outer(at::arange(distance_bias_->size(0), options).log1p(),
                     at::arange(-heads_, 0, options) * (2.0 / heads_));
  }

  int64_t heads_;
  double rate_;
  double attention_rate_;
  LayerNorm attention_norm_;
  Linear mixed_;
  Parameter distance_bias_;
  Linear attended_;
  LayerNorm hidden_norm_;
  Linear hidden_;
  Linear change_;
};

/// Causal self-attention over each query's items, with no padding. A query gets the vector at its
/// latest item, or zeros if it has none. Attention knows how far back an item is, and not where a
/// sequence starts, so a history may be longer than any in training.
Forward build_transformer(LayerBuilder& layer) {
  layer.takes({Kind::kSparse, Kind::kDense});
  if (!layer.inputs()[0].log || layer.schema().sequence_length == 0 ||
      layer.inputs()[1].dense.dim() != 2) {
    layer.refuse_inputs(
        R"(takes the "history" of a log with data.time, then a vector for each item)");
  }
  const int64_t width = layer.inputs()[1].dense.size(-1);
  const int64_t heads = layer["heads"].integer_or(1, 1, width);
  if (width % heads != 0) {
    layer["heads"].fail("must divide the items' width of ", width, ", but is ", heads);
  }
  const LayerNorm first_norm(layer, "first_norm.", width);
  std::vector<TransformerBlock> blocks;
  for (int64_t left = layer["blocks"].integer_or(2, 1, kMaxBlocks); left > 0; --left) {
    blocks.emplace_back(layer, concat(blocks.size(), "."), width, heads);
  }
  const LayerNorm last_norm(layer, "last_norm.", width);
  const double rate = read_dropout(layer["dropout"]);
  const int64_t length = layer.schema().sequence_length;

  return [=](const Values& inputs, bool training) -> Value {
    const LogBatch& log = *inputs[0].log;
    const at::Tensor& items = inputs[1].dense;
    const int64_t tokens = log.tokens.size(0);
    const Sequences sequences{pattern_of(log.earlier, tokens),
                              one_in_each_row(log.distances, length)};
    at::Tensor x = matmul(picking(one_in_each_row(log.tokens, log.slots), items), items);
    x = apply_dropout(first_norm(x), rate, training);
    for (const TransformerBlock& block : blocks) {
      x = block(x, sequences, training);
    }
    x = last_norm(x);
    return matmul(picking(pattern_of(log.latest, tokens), x), x);
  };
}

const LayerType kTransformerLayer("transformer", build_transformer,
                                  {"blocks", "heads", "hidden", "dropout", "attention_dropout"});

}  // namespace
}  // namespace sparseloom::training
