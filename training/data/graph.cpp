#include "training/data/graph.h"

#include <algorithm>
#include <cmath>

#include "training/data/values/ids.h"
#include "training/io/tables/paths.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostEdgeColumns = 16;  // without a header

/// The column that the config names, or else the first that has one of the `usual` names.
std::string edge_column(const std::string& configured, const std::vector<std::string>& names,
                        const std::vector<std::string>& usual) {
  const auto found = std::ranges::find_first_of(names, usual, {}, loose_name);
  return !configured.empty() || found == names.end() ? configured : *found;
}

/// The source, the target and perhaps the weight. Names the columns in `options` if the file's
/// first row is an edge.
std::vector<ColumnRequest> edge_columns(const fs::path& file, const EdgeFormat& spec,
                                        const Vocabulary& nodes, FileOptions& options) {
  const GraphSpec& graph = spec.graph;
  const bool is_format_1 = spec.spelling.is_format_1;
  std::vector<std::string> names = open_file(file, options, {})->names();
  if (names.size() < 2) {
    throw UserError(file.string(), ": an edge file needs two columns of node ids");
  }
  const auto is_id = [&](const std::string& name) {
    Ids ids(spec.spelling, 0);
    return is_integer(ids.of(name)) || nodes.find(ids.of(name)) != Vocabulary::kUnknown;
  };
  if (!is_parquet(file) && !names[0].empty() && (is_id(names[0]) || is_id(names[1]))) {
    if (names.size() > kMostEdgeColumns && !is_format_1) {
      throw UserError(file.string(), ": has ", names.size(),
                      " columns and no header; an edge file ",
                      "needs a row for each edge, so transpose an edge_index before you save it");
    }
    for (size_t i = 0; i < names.size(); ++i) {
      names[i] = i == 0   ? "source"
                 : i == 1 ? "target"
                 : i == 2 ? "weight"
                          : concat("column ", i + 1);
    }
    options.columns = names;
  }
  const bool has_unnamed_third = names.size() == 3 && names[2].empty() && !names[0].empty();
  std::erase_if(names, is_stored_index);
  std::string source = edge_column(graph.source, names, {"source", "src", "from"});
  std::string target = edge_column(graph.target, names, {"target", "dst", "to", "destination"});
  std::string weight = edge_column(graph.weight, names, {"weight", "weights", "edgeweight"});
  std::erase_if(names,
                [&](auto& name) { return name == source || name == target || name == weight; });
  for (std::string* column : {&source, &target}) {
    if (column->empty() && !names.empty()) {
      *column = names.front();
      names.erase(names.begin());
    }
  }
  if (weight.empty() && names.size() == 1 && is_format_1) {
    weight = names[0];
  }
  std::vector<ColumnRequest> requests = {{source, "data.graph.source", false, is_format_1},
                                         {target, "data.graph.target", false, is_format_1}};
  if (graph.weighted && (!weight.empty() || (has_unnamed_third && !is_format_1))) {
    requests.push_back({weight, "data.graph.weight"});
  }
  return requests;
}

void read_edge_table(const fs::path& file, const EdgeFormat& spec, const std::string& encoding,
                     const Vocabulary& nodes, Edges& edges) {
  FileOptions options{
      .encoding = encoding, .quoted = spec.files.quoted, .escaped = spec.files.escaped};
  const auto requests = edge_columns(file, spec, nodes, options);
  TableReader reader({file.string()}, options, requests);
  QuantityReader quantities(spec.spelling);
  while (const std::optional<Block> block = reader.next()) {
    Ids ids(spec.spelling, block->separator);
    const auto sources = nodes.find_all(ids.of(block->columns[0].cells));
    const auto targets = nodes.find_all(ids.of(block->columns[1].cells));
    // A separator that ends each line makes a column with neither a name nor values.
    const bool has_weights =
        requests.size() > 2 &&
        !(requests[2].name.empty() && std::ranges::all_of(block->columns[2].cells, &Cell::empty));
    const auto weights =
        has_weights ? quantities.numbers(*block, 2) : std::vector<double>(block->size(), 1);
    for (size_t row = 0; row < block->size(); ++row) {
      if (sources[row] == Vocabulary::kUnknown || targets[row] == Vocabulary::kUnknown) {
        block->fail(sources[row] == Vocabulary::kUnknown ? 0 : 1, row, "is an unknown node",
                    spec.graph.node.empty()
                        ? "; without data.graph.node, nodes are numbered from 0 in the data file"
                        : "");
      }
      if (std::isnan(weights[row])) {
        block->fail(2, row, "is no weight; set data.graph.weight to false to ignore the column");
      }
    }
    edges.sources.insert(edges.sources.end(), sources.begin(), sources.end());
    edges.targets.insert(edges.targets.end(), targets.begin(), targets.end());
    edges.weights.insert(edges.weights.end(), weights.begin(), weights.end());
  }
}

/// An edge whose reverse is listed keeps its own weight, so either way of listing gives one graph.
void add_missing_reverses(Edges& edges) {
  std::vector<std::pair<int32_t, int32_t>> listed(edges.sources.size());
  for (size_t i = 0; i < listed.size(); ++i) {
    listed[i] = {edges.sources[i], edges.targets[i]};
  }
  std::ranges::sort(listed);
  for (size_t i = 0; i < listed.size(); ++i) {
    const std::pair reverse(edges.targets[i], edges.sources[i]);
    if (!std::ranges::binary_search(listed, reverse)) {
      edges.sources.push_back(reverse.first);
      edges.targets.push_back(reverse.second);
      edges.weights.push_back(edges.weights[i]);
    }
  }
}

}  // namespace

bool is_matrix_market(const fs::path& file, const std::string& encoding) {
  return !is_parquet(file) &&
         (file.extension() == ".mtx" || trim(TextFile(file, encoding).pending()).starts_with("%%"));
}

Edges read_edges(const std::vector<std::string>& paths, const EdgeFormat& spec,
                 const Vocabulary& nodes, const std::string& other_encoding) {
  const std::string& encoding = other_encoding.empty() ? spec.files.encoding : other_encoding;
  Edges edges;
  for (const fs::path& file : input_files(paths)) {
    if (is_matrix_market(file, encoding)) {
      read_matrix_market(TextFile(file, encoding), nodes.size(), edges);
    } else {
      read_edge_table(file, spec, encoding, nodes, edges);
    }
  }
  if (!spec.graph.weighted) {
    std::ranges::fill(edges.weights, 1.0F);
  }
  if (spec.graph.undirected) {
    add_missing_reverses(edges);
  }
  return edges;
}

Edges renumber_edges(const Encoding& encoding, const Vocabulary& nodes, const std::string& file) {
  Edges edges = encoding.edges;
  for (std::vector<int32_t>* ends : {&edges.sources, &edges.targets}) {
    for (int32_t& end : *ends) {
      const std::string_view id = encoding.nodes[end];
      end = nodes.find(id);
      if (end == Vocabulary::kUnknown) {
        throw UserError(file, ": has no node ", quote(id), ", which the training edges name");
      }
    }
  }
  return edges;
}

}  // namespace sparseloom::training
