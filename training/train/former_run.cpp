#include "training/train/former_run.h"

#include <nlohmann/json.hpp>

#include "training/model/objectives/objective.h"
#include "training/model/optimizer.h"
#include "training/model/pretrained.h"
#include "training/serve/stored_state.h"

namespace sparseloom::training {
namespace {

Json only(const Node& object, const Node::Names& keys) {
  Json kept = Json::object();
  for (const std::string& key : keys) {
    kept[key] = object[key] ? object[key].json() : Json();
  }
  return kept;
}

Json without(const Node& object, const Node::Names& keys) {
  Json kept = object.json();
  for (const std::string& key : keys) {
    kept.erase(key);
  }
  return kept;
}

/// What the stored ids, weights and optimizers depend on.
Node meaning_of(const Node& config) {
  const Node data = config["data"];
  Json meaning = {{"loss", type_of(config["loss"]).json()},
                  {"optimizer", type_of(config["optimizer"]).text_or("adam")},
                  {"data", only(data, {"label", "threshold", "positive"})}};
  meaning["data"]["log"] =
      data["log"] ? only(data["log"], {"user", "item", "ordered", "length"}) : Json();
  meaning["data"]["graph"] = static_cast<bool>(data["graph"]);
  meaning["data"]["time"] = data["log"] && data["time"];
  for (const Node& table : config["tables"].members()) {
    Json& kept = meaning["tables"][table.key()] =
        only(table, {"dim", "combiner", "dtype", "hash_buckets", "padding_id", "dynamic"});
    kept["optimizer"] =
        type_of(table["optimizer"] ? table["optimizer"] : config["optimizer"]).text_or("adam");
    kept["position"] = meaning["tables"].size();
  }
  for (const Node& feature : config["features"].members()) {
    Json& kept = meaning["features"][feature.key()] = without(feature, kModelFeatureKeys);
    kept["position"] = meaning["features"].size();
  }
  for (const Node& layer : config["model"].elements()) {
    meaning["model"].push_back(without(layer, {"dropout", "attention_dropout", "rate"}));
  }
  return Node(std::move(meaning));
}

RunFolder former_folder(const Node& from, const RunFolder& new_folder) {
  const RunFolder folder{from.text()};
  if (std::error_code absent; std::filesystem::equivalent(folder.path, new_folder.path, absent)) {
    from.fail("is the folder to train into; pass another --out");
  }
  const Node manifest = folder.read_manifest();
  if (!std::filesystem::exists(folder.model())) {
    from.fail(folder.path.string(), " has no model yet");
  }
  return folder.as_in(manifest);
}

bool is_of_dynamic_table(const std::string& name, const std::vector<TablePlan>& tables) {
  return std::ranges::any_of(tables, [&](const TablePlan& table) {
    return table.config->dynamic && name.starts_with("tables." + table.config->name + ".");
  });
}

/// Copies what a former model had. A table that has grown keeps its further rows.
void overlay(const NamedTensors& former, const std::vector<TablePlan>& tables,
             NamedTensors& state) {
  for (auto& [name, tensor] : state) {
    const auto found = former.find(name);
    TORCH_CHECK(found != former.end(), "train.from has no ", name);
    const at::Tensor& old = found->second;
    if (is_of_dynamic_table(name, tables)) {
      tensor = old.to(tensor.device(), old.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
    } else {
      (old.dim() == 0 ? tensor : tensor.narrow(0, 0, old.size(0))).copy_(old);
    }
  }
}

NamedTensors state_of(const Model& model) {
  NamedTensors state = model.table_state(/*with_slots=*/true);
  state.merge(model.layer_state(/*with_slots=*/true));
  return state;
}

}  // namespace

FormerRun::FormerRun(const Node& config, const RunFolder& new_folder, const Ranks& ranks)
    : folder_(former_folder(config["train"]["from"], new_folder)),
      scratch_folder_(new_folder.path),
      config_(folder_.read_manifest()["config"].json()),
      encoder_(folder_.read_encoder(folder_.read_manifest())) {
  const std::string difference = first_difference(meaning_of(config_), meaning_of(config));
  if (!difference.empty()) {
    throw UserError(difference, ": differs from that of ", folder_.path.string(),
                    ", whose weights would not fit; undo that, or train without --from");
  }
  const Node valid = config["data"]["valid"];
  const bool holds_out = (valid.is_number() && valid.number() > 0) || config["data"]["split"];
  if (config_["train"]["refit"].is_number() && holds_out && !config["data"]["log"] &&
      !config["train"]["refit"].is_number() && ranks.is_leader() &&
      folder_.read_manifest()["fingerprint"]["data.train"].text() ==
          data_fingerprint(config, task_of(config))["data.train"]) {
    throw UserError("train.from: ", folder_.path.string(),
                    " was refitted on these very files, so it "
                    "knows their validation rows; give it new rows");
  }
}

std::string FormerRun::digest() const {
  return encoder_.identity() + TensorFile(folder_.model(), /*is_trusted=*/true).metadata("crc32c");
}

void FormerRun::load_into(Model& model, const Node& config, const Encoder& encoder) const {
  const ModelOptions on_host{.scratch_folder = scratch_folder_};
  // First, so that the seed gives it the initial values of a model in one process.
  std::optional<Model> whole;
  if (model.ranks().size() > 1) {
    make_objective(config, encoder, whole.emplace(config, encoder.schema(), on_host));
    load_pretrained(config, encoder, *whole);
  }
  Model former(config_, encoder_.schema(), on_host);
  make_objective(config_, encoder_, former);
  const bool has_checkpoint = std::filesystem::exists(folder_.checkpoints()[0]);
  if (has_checkpoint) {
    load_state(folder_, folder_.checkpoints()[0], former, /*with_slots=*/true);
  } else if (std::ranges::any_of(model.tables(),
                                 [](auto& table) { return table.config->dynamic.has_value(); })) {
    throw UserError("train.from: ", folder_.path.string(),
                    " has no checkpoint, which a dynamic table needs");
  } else {
    note(folder_.path.string() + " has no checkpoint, so the optimizers start afresh");
  }
  NamedTensors stored = state_of(former);
  Model best(config_, encoder_.schema(), {Purpose::kInference, at::kCPU, scratch_folder_});
  make_objective(config_, encoder_, best);
  load_weights(folder_, best);
  for (const auto& [name, tensor] : state_of(best)) {
    // A dynamic table's rows move between epochs, so its state is that of one moment. A step count
    // goes with the slots.
    const bool is_latest = is_of_dynamic_table(name, model.tables()) || name.ends_with(".step");
    if (!is_latest) {
      stored[name] = tensor;
    }
  }

  (whole ? *whole : model).load_state([&](NamedTensors& state) {
    overlay(stored, model.tables(), state);
  });
  if (whole) {
    model.load_parts(std::array{state_of(*whole)});
  }
}

}  // namespace sparseloom::training
