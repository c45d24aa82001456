#include "training/init/graph.h"

#include <ATen/ATen.h>

#include "training/data/graph.h"
#include "training/data/values/ids.h"
#include "training/io/tables/paths.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kGraphWidth = 64;
constexpr int kResidualBlocks = 3;
/// Below this, the labels alone cannot teach a deep model whom to listen to.
constexpr int64_t kFewLabelsPerClass = 200;
constexpr int64_t kFewestLabelledEdges = 20;

bool could_name_nodes(const ColumnProfile& column) {
  return !column.is_list && column.missing == 0 && column.values.size() == column.counted &&
         column.share([](auto text) { return is_number(text) && !is_integer(text); }) == 0;
}

Vocabulary ids_in(const ColumnProfile& column, const std::string& file, const EdgeFormat& format) {
  Vocabulary nodes;
  TableReader reader({file}, format.files, {{column.name, "init"}});
  while (const std::optional<Block> block = reader.next()) {
    nodes.add_all(Ids(format.spelling, block->separator).of(block->columns[0].cells));
  }
  return nodes;
}

/// One way to read the ends of the edges.
struct Naming {
  std::string column;  ///< empty for the numbers of the rows
  Edges edges;

  std::string described() const { return column.empty() ? "their row, from 0" : quote(column); }
};

/// Those in which every end of an edge is a node.
std::vector<Naming> namings_that_fit(const std::string& file, int64_t rows,
                                     const std::vector<const ColumnProfile*>& candidates,
                                     bool with_row_numbers, const EdgeFormat& format) {
  std::vector<Naming> namings;
  const auto attempt = [&](const std::string& column, const Vocabulary& nodes) {
    try {
      namings.push_back({column, read_edges(format.graph.edges, format, nodes)});
    } catch (const UserError&) {  // NOLINT(bugprone-empty-catch): reading the data reports it
    }
  };
  for (const ColumnProfile* column : candidates) {
    attempt(column->name, ids_in(*column, file, format));
  }
  if (with_row_numbers && !namings.empty()) {
    Vocabulary numbers;
    for (int64_t row = 0; row < rows; ++row) {
      numbers.add(std::to_string(row));
    }
    attempt("", numbers);
  }
  return namings;
}

/// How alike the labels at the two ends of an edge are: 1 if always, and 0 if only by chance. Test
/// labels play no part.
double likeness_of_neighbours(const Graph& graph, Task task) {
  at::Tensor is_known = at::zeros({graph.nodes.size}, at::kBool);
  for (const Split split : {Split::kTrain, Split::kValid}) {
    is_known.index_fill_(0, graph.split_nodes.at(static_cast<size_t>(split)), true);
  }
  const at::Tensor& edges = graph.edge_index;
  const at::Tensor counts = is_known.index({edges}).all(0) & (edges[0] != edges[1]);
  const at::Tensor ends =
      graph.nodes.labels.index({edges.index_select(1, counts.nonzero().squeeze(1))});
  if (ends.size(1) < kFewestLabelledEdges) {
    return NAN;
  }
  if (task != Task::kMulticlass) {
    return at::corrcoef(ends.to(at::kDouble))[0][1].item<double>();
  }
  const auto same = (ends[0] == ends[1]).to(at::kDouble).mean().item<double>();
  const auto chance = (at::bincount(ends.flatten()) / ends.numel()).square().sum().item<double>();
  return (same - chance) / (1 - chance);
}

/// Adds layers one after another.
class Chain {
 public:
  Chain(Json first, Recipe& recipe) : layers_(Json::array({std::move(first)})), recipe_(recipe) {}

  Json last() const { return layers_.back()["name"]; }
  const Json& layers() const { return layers_; }

  /// The last layer is its input, after `first_input` if there is one.
  void add(const std::string& name, const char* type, const Json& settings = Json::object(),
           const Json& first_input = {}) {
    Json layer = {{"name", recipe_.fresh_name(name)},
                  {"type", type},
                  {"inputs", first_input.is_null() ? Json::array({last()})
                                                   : Json::array({first_input, last()})}};
    layer.update(settings);
    layers_.push_back(std::move(layer));
  }

 private:
  Json layers_;
  Recipe& recipe_;
};

/// Two convolutions, under heavy dropout and decay, spread a few labels over similar neighbours.
void smooth_over_neighbours(Json& config, Chain& model, const Json& outputs) {
  Json& features = config["features"];
  const bool has_one_table = features.size() == 1 && features.front().contains("table");
  for (Json& feature : features) {
    if (feature.contains("table")) {
      Json& table = config["tables"][feature["table"].get<std::string>()];
      table["dim"] = has_one_table ? Json(kGraphWidth) : table["dim"];
      table.erase("min_count");
      feature["dropout"] = 0.5;
    }
  }
  // A table is a linear map already, and a second one only helps to overfit.
  Json first = has_one_table ? Json::object() : Json{{"units", kGraphWidth}, {"dropout", 0.5}};
  first["activation"] = "relu";
  model.add("hidden", "gcn", first, "graph");
  model.add("prediction", "gcn", {{"units", outputs}, {"dropout", 0.5}}, "graph");
  config["optimizer"] = {{"type", "adam"}, {"learning_rate", 0.01}, {"l2", 0.0005}};
}

/// Residual blocks keep a node's own row apart from its neighbours', which may differ from it.
void compare_with_neighbours(Json& config, Chain& model, const Json& outputs) {
  model.add("start", "linear", {{"units", kGraphWidth}});
  for (int block = 1; block <= kResidualBlocks; ++block) {
    const Json skipped = model.last();
    model.add(concat("norm", block), "layer_norm");
    model.add(concat("sage", block), "sage",
              {{"units", kGraphWidth}, {"activation", "gelu"}, {"dropout", 0.2}}, "graph");
    model.add(concat("change", block), "linear", {{"units", kGraphWidth}});
    model.add(concat("block", block), "add", Json::object(), skipped);
  }
  model.add("norm", "layer_norm");
  model.add("prediction", "linear", {{"units", outputs}});
  config["optimizer"] = {{"type", "adam"}, {"learning_rate", 0.003}};
}

}  // namespace

bool is_named_as_nodes(std::string_view column) {
  const std::string name = loose_name(column);
  return name.starts_with("node") || is_named_as_ids(column);
}

std::string find_node_column(const std::string& file, const Profile& profile,
                             const std::set<std::string>& features, const EdgeFormat& format) {
  std::vector<const ColumnProfile*> named, others;
  if (!is_matrix_market(input_files(format.graph.edges).front(), format.files.encoding)) {
    for (const ColumnProfile& column : std::span(profile.columns).subspan(1)) {
      // A column with this name is meant for the ids, and a gap or a repeat in it is a mistake.
      const bool is_meant =
          loose_name(column.name) == "node" || loose_name(column.name) == "nodeid";
      if ((is_meant || could_name_nodes(column)) && !features.contains(column.name)) {
        (is_named_as_nodes(column.name) ? named : others).push_back(&column);
      }
    }
  }
  std::vector<Naming> namings = namings_that_fit(file, profile.rows, named, false, format);
  if (namings.empty()) {
    namings = namings_that_fit(file, profile.rows, others, /*with_row_numbers=*/true, format);
  }
  if (namings.empty()) {
    // A column that is called an id but does not fit is a mistake to report, not a cue to count.
    namings.push_back({named.empty() ? "" : named.front()->name});
  }
  const Naming& first = namings.front();
  for (const Naming& other : namings) {
    if (other.edges.sources != first.edges.sources || other.edges.targets != first.edges.targets) {
      throw UserError("the edges could name nodes by ", first.described(), " or by ",
                      other.described(), "; pass --node with the column of their ids, or --keep ",
                      "with one that is only a feature");
    }
  }
  note("the edges name nodes by " + first.described());
  return first.column;
}

void use_graph(Json& config, const Dataset& rows, const LabelRole& label, Recipe& recipe) {
  const double likeness = likeness_of_neighbours(rows.graph(), label.task);
  const int64_t classes = label.task == Task::kMulticlass ? label.classes : 2;
  const bool smooths = likeness > 0.5 && rows.rows(Split::kTrain) < kFewLabelsPerClass * classes;
  note(smooths
           ? "labels are few and neighbours tend to share them, so the model averages neighbours"
           : "the model keeps each node apart from its neighbours");
  if (Json& features = config["features"]; features.contains("graph")) {
    // The layers know the edges by this name.
    const std::string name = recipe.fresh_name("graph");
    Json feature = features["graph"];
    feature["column"] = "graph";
    features.erase("graph");
    features[name] = std::move(feature);
    std::ranges::replace(config["model"][0]["inputs"].get_ref<Json::array_t&>(), Json("graph"),
                         Json(name));
  }
  Chain model(config["model"][0], recipe);
  const Json outputs = config["model"].back()["units"].back();
  (smooths ? smooth_over_neighbours : compare_with_neighbours)(config, model, outputs);
  config["model"] = model.layers();
  // An epoch is one step.
  config["train"] = {{"epochs", 1000}, {"patience", 100}, {"seed", 0}};
}

}  // namespace sparseloom::training
