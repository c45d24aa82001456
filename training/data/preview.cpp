#include "training/data/preview.h"

#include <nlohmann/json.hpp>

#include "training/data/encoding.h"
#include "training/data/tensors.h"

namespace sparseloom::training {
namespace {

template <typename T>
T element(const at::Tensor& tensor, int64_t index) {
  return tensor.const_data_ptr<T>()[index];
}

Json describe_feature(const Encoder& encoder, const FeatureInfo& info, const FeatureValues& values,
                      int64_t row) {
  const auto id = [&](int64_t i) {
    return encoder.id(info.table, element<int64_t>(values.ids, i));
  };
  if (info.kind == FeatureKind::kId) {
    return id(row);
  }
  Json list = Json::array();
  if (info.kind == FeatureKind::kNumbers) {
    for (int64_t i = 0; i < info.width; ++i) {
      list.push_back(element<float>(values.numbers, row * info.width + i));
    }
    return list;
  }
  const auto end = element<int64_t>(values.offsets, row + 1);
  for (auto i = element<int64_t>(values.offsets, row); i < end; ++i) {
    list.push_back(values.weights.defined()
                       ? Json::array({id(i), element<float>(values.weights, i)})
                       : Json(id(i)));
  }
  return list;
}

/// `split` is null for a node that is in none, and so has no label.
void print_row(const Encoder& encoder, const Batch& batch, int64_t row, const char* split,
               std::ostream& out) {
  const Schema& schema = encoder.schema();
  Json line = {{"split", split == nullptr ? Json() : Json(split)}};
  for (size_t i = 0; i < schema.features.size(); ++i) {
    const FeatureInfo& info = schema.features[i];
    line["features"][info.name] = describe_feature(encoder, info, batch.features[i], row);
  }
  if (split != nullptr && batch.labels.defined()) {
    const at::ScalarType type = batch.labels.scalar_type();
    line["label"] = type == at::kLong    ? Json(schema.classes[element<int64_t>(batch.labels, row)])
                    : type == at::kFloat ? Json(element<float>(batch.labels, row))
                                         : Json(element<double>(batch.labels, row));
  }
  if (batch.weights.defined()) {
    line["weight"] = element<float>(batch.weights, row);
  }
  out << Node(std::move(line)).dump() << '\n';
}

void preview_graph(const Dataset& dataset, int64_t limit, std::ostream& out) {
  const Graph graph = dataset.graph();
  std::vector<const char*> splits(graph.nodes.size);
  for (size_t split = 0; split < kSplitNames.size(); ++split) {
    for (int64_t i = 0; i < graph.split_nodes[split].numel(); ++i) {
      splits[element<int64_t>(graph.split_nodes[split], i)] = kSplitNames[split];
    }
  }
  for (int64_t row = 0; row < std::min(limit, graph.nodes.size); ++row) {
    print_row(dataset.encoder(), graph.nodes, row, splits[row], out);
  }
  const int64_t edges = graph.edge_weights.numel();
  for (int64_t edge = 0; edge < std::min(limit, edges); ++edge) {
    out << Json{{"source", element<int64_t>(graph.edge_index, edge)},
                {"target", element<int64_t>(graph.edge_index, edges + edge)},
                {"weight", element<float>(graph.edge_weights, edge)}}
        << '\n';
  }
}

void preview_log(const Encoder& encoder, int64_t limit, std::ostream& out) {
  const Encoding& encoding = *encoder.encoding();
  const Log& log = *encoding.log;
  Timelines::Chunk chunk;
  for (const Side side : {Side::kUser, Side::kItem}) {
    const Party& party = log.of(side);
    for (int32_t member = 0; member < std::min<int64_t>(limit, party.nobody()); ++member) {
      Json line = {{side == Side::kUser ? "user" : "item", party.ids[member]}};
      for (size_t split = 0; split < kSplitNames.size() && side == Side::kUser; ++split) {
        Json& items = line[kSplitNames[split]] = Json::array();
        const Timeline timeline = log.timelines.find(member, chunk);
        for (const int32_t item : timeline.of(static_cast<Split>(split))) {
          items.push_back(log.items.ids[item]);
        }
      }
      const Rows row = party.features.select({&member, 1});
      for (size_t i = 0; const FeatureSpec& feature : encoding.spec.features) {
        if (const Column& column = row.features[i++]; feature.info.side == side) {
          line["features"][feature.info.name] =
              describe_feature(encoder, feature.info, to_values(column, 1, feature, false), 0);
        }
      }
      out << Node(std::move(line)).dump() << '\n';
    }
  }
}

}  // namespace

void preview_rows(const Dataset& dataset, int64_t limit, std::ostream& out) {
  if (dataset.schema().has_log) {
    preview_log(dataset.encoder(), limit, out);
    return;
  }
  if (dataset.schema().has_graph) {
    preview_graph(dataset, limit, out);
    return;
  }
  for (size_t split = 0; split < kSplitNames.size(); ++split) {
    const auto stream = dataset.stream(static_cast<Split>(split), {});
    int64_t left = limit;
    for (std::optional<Batch> batch; left > 0 && (batch = stream->next());) {
      for (int64_t row = 0; row < batch->size && left > 0; ++row, --left) {
        print_row(dataset.encoder(), *batch, row, kSplitNames[split], out);
      }
    }
  }
}

}  // namespace sparseloom::training
