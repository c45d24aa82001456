#include "training/serve/predictor.h"

#include <sparseloom/runtime.h>

#include <nlohmann/json.hpp>

#include "training/data/spec.h"
#include "training/model/device.h"
#include "training/serve/stored_state.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kExportedAtOnce = 1 << 20;

/// A run may be used where its data is not.
std::vector<std::filesystem::path> files_if_any(const std::string& path) {
  try {
    return input_files(path);
  } catch (const std::runtime_error&) {
    return {};
  }
}

}  // namespace

std::vector<OutputColumn> output_columns(const Request& request,
                                         const std::vector<OutputColumn>& own) {
  std::vector<OutputColumn> columns = own;
  for (const std::string& name : request.copy_columns) {
    if (std::ranges::count(columns, name, &OutputColumn::name) > 0) {
      throw UserError("--copy: the output already has a column ", quote(name));
    }
    columns.insert(columns.end() - std::ssize(own), {name, std::vector<std::string>()});
  }
  return columns;
}

std::unique_ptr<Predictor> Predictor::open(const RunFolder& folder, const std::string& device) {
  const Node manifest = folder.read_manifest();
  if (!std::filesystem::exists(folder.model())) {
    throw UserError(folder.path.string(), " has no model yet; the first epoch ends with one");
  }
  if (!std::filesystem::exists(folder.metrics()) && std::filesystem::exists(folder.history())) {
    note(folder.path.string() + " is not finished; using its best model so far");
  }
  auto predictor =
      std::make_unique<Predictor>(Node(manifest["config"].json()), folder.read_encoder(manifest),
                                  folder.as_in(manifest), choose_device(device, "--device"));
  predictor->manifest_ = manifest;
  return predictor;
}

Predictor::Predictor(const Node& config, Encoder encoder, RunFolder folder, at::Device device,
                     const Ranks& ranks)
    : config_(config),
      encoder_(std::move(encoder)),
      folder_(std::move(folder)),
      device_(device),
      model_(config, encoder_.schema(),
             {Purpose::kInference, device, folder_.path, ranks,
              StreamOptions{}.batch_size * ranks.size()}),
      objective_(make_objective(config, encoder_, model_)),
      some_predictions_(objective_->predictions(model_.placeholder_output())),
      epoch_(load_weights(folder_, model_)) {
  model_.freeze();
}

void Predictor::with_rows(const Request& request, ReadOptions options,
                          c10::function_ref<void(const ExampleStream&)> use) const try {
  options.copy_columns = request.copy_columns;
  options.edges = request.edges;
  options.encoding = request.encoding;
  options.history = request.history;
  if (!request.history.empty() && !encoder_.schema().has_log) {
    throw UserError(
        "--history applies only to a run from a log; this model takes all that it knows "
        "of a user from the columns of --data");
  }
  options.pin_memory = device_.is_cuda();
  if (encoder_.schema().has_graph) {
    Graph graph = encoder_.read_graph(request.data, options);
    const at::Tensor nodes = graph.split_nodes[static_cast<size_t>(Split::kTest)];
    Examples examples = graph_examples(std::move(graph), device_);
    if (options.labels) {
      examples.score_nodes(nodes.to(device_));
    }
    use(stream_of(std::move(examples)));
  } else if (request.edges.empty()) {
    use(stream_to(device_, encoder_.read(request.data, options)));
  } else {
    throw UserError("--edges applies only to a model of a graph");
  }
  sparseloom::check();
} catch (const NotFinite& error) {
  if (encoder_.schema().has_log) {
    throw;  // Its rows hold only ids.
  }
  throw UserError(encoder_.place_of(error.row, request.data, options),
                  ": the model gives no finite result, since the numbers of this row",
                  encoder_.schema().has_graph ? " or its neighbours" : "",
                  " are too far from those of training");
}

bool Predictor::is_training_data(const Input& input) const {
  const std::string stored = manifest_["fingerprint"]["data.train"].text_or("");
  return !input.rows && stored.substr(0, stored.find('-')) == digest_files(input.paths);
}

void Predictor::check_output(const Request& request) const {
  const std::string& output = request.output.path;
  if (output.empty() || !std::filesystem::exists(output)) {
    return;
  }
  const auto refuse_among = [&](const std::vector<std::filesystem::path>& files, const char* what) {
    if (is_among(output, files)) {
      throw UserError("--output: ", output, " is ", what, ", and would be overwritten");
    }
  };
  refuse_among(folder_.files(), "a part of the run");
  for (const Input& input :
       {request.data, Input(request.edges), request.history, request.candidates}) {
    if (!input.rows) {
      refuse_among(input_files(input.paths), "an input");
    }
  }
  const Node config = manifest_["config"];
  for (const auto& [key, paths] : data_paths(config)) {
    for (const std::string& path : paths) {
      refuse_among(files_if_any(path), "data of the run");
    }
  }
  for (const Node& table : config["tables"].members()) {
    if (table["pretrained"]) {
      refuse_among(files_if_any(table["pretrained"].text()), "the run's pretrained file");
    }
  }
}

Evaluation Predictor::evaluate(const Request& request) {
  ReadOptions options{.is_training_data =
                          encoder_.draws_splits() && is_training_data(request.data)};
  if (!request.split.empty()) {
    const Node::Names names(kSplitNames.begin(), kSplitNames.end());
    const auto found = std::ranges::find(names, request.split);
    if (found == names.end()) {
      throw UserError("--split: unknown split ", quote(request.split),
                      suggest(request.split, names));
    }
    options.split = static_cast<Split>(found - names.begin());
  }
  Evaluation evaluation;
  with_rows(request, options, [&](const ExampleStream& stream) { evaluation = evaluate(stream); });
  return evaluation;
}

void Predictor::predict(const Request& request) {
  check_output(request);
  std::vector<OutputColumn> columns = output_columns(request, {{"prediction", some_predictions_}});
  TableWriter writer(request.output, columns);
  with_rows(request, {.labels = false, .reads_item = true}, [&](const ExampleStream& stream) {
    for (int64_t rows = 0; std::optional<Examples> examples = stream();) {
      const Output output = model_.infer(*examples);
      check_finite(output.value, std::exchange(rows, rows + examples->batch.size));
      columns.back().cells = objective_->predictions(output);
      for (size_t i = 0; i < request.copy_columns.size(); ++i) {
        columns[i].cells = std::move(examples->batch.copied[i]);
      }
      writer.write(columns);
    }
  });
  writer.commit();
}

void Predictor::export_table(const std::string& name, const Destination& output,
                             bool as_int8) const {
  check_output({.output = output});
  Node::Names names;
  for (const TableInfo& table : encoder_.schema().tables) {
    names.push_back(table.name);
  }
  const int64_t table = std::ranges::find(names, name) - names.begin();
  if (table == std::ssize(names)) {
    throw UserError("--table: there is no table ", quote(name), suggest(name, names));
  }
  const Embedding& embedding = model_.inputs().embedding();
  const at::Tensor weights = embedding->table(name);
  const at::Tensor rows = model_.tables()[table].config->dynamic
                              ? embedding->table_ids(name)
                              : at::arange(weights.size(0), at::kLong);
  const QuantizedTable quantized = as_int8 ? embedding->export_int8(name) : QuantizedTable{};
  const int64_t dim = weights.size(1);

  const auto columns_of = [&](int64_t first, int64_t last) {
    std::vector<OutputColumn> columns = {{"id", std::vector<std::string>()}};
    for (const int64_t row : to_vector<int64_t>(rows.slice(0, first, last))) {
      columns[0].append(encoder_.id(table, row));
    }
    if (!as_int8) {
      columns.push_back({"vector", to_vector<float>(weights.slice(0, first, last)), dim});
      return columns;
    }
    columns.push_back({"codes", to_vector<int8_t>(quantized.codes.slice(0, first, last)), dim});
    columns.push_back({"scale", to_vector<float>(quantized.scale.slice(0, first, last))});
    columns.push_back({"offset", to_vector<float>(quantized.offset.slice(0, first, last))});
    return columns;
  };
  TableWriter writer(output, columns_of(0, 0));
  const int64_t step = kExportedAtOnce / dim;
  for (int64_t first = 0; first < rows.size(0); first += step) {
    writer.write(columns_of(first, std::min(first + step, rows.size(0))));
  }
  writer.commit();
}

}  // namespace sparseloom::training
