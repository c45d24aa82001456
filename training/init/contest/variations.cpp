#include "training/init/contest/variations.h"

#include <nlohmann/json.hpp>
#include <set>

namespace sparseloom::training {
namespace {

/// Each wide table is as wide as the output, and each feature costs a lookup.
constexpr int64_t kMostWideOutputs = 32;
constexpr size_t kMostFeatures = 500;

/// Edits a config whose model is a `concat` of all features and then an `mlp`.
class Editor {
 public:
  explicit Editor(const InitialConfig& initial)
      : config_(initial.config.json()), outputs_(initial.outputs) {
    for (const auto& [name, feature] : config_["features"].items()) {
      taken_.insert(name);
      (feature.contains("table") ? vectors_ : numbers_).push_back(name);
    }
    for (const Json& layer : config_["model"]) {
      taken_.insert(layer["name"]);
    }
    terms_.push_back(config_["model"][1]["name"]);
  }

  void add_ids(const std::vector<std::string>& columns) {
    for (const std::string& column : columns) {
      const std::string name = add_feature(column + "_id", {{"column", column}},
                                           {{"dim", kDim},
                                            {"initializer", {{"type", "normal"}, {"scale", 0.02}}},
                                            {"min_count", 5},
                                            {"unseen_rate", 0.1}});
      vectors_.push_back(name);
      config_["model"][0]["inputs"].push_back(name);
    }
  }

  /// Adagrad moves a rare id about as far as its few rows warrant, so all ids get a weight.
  void add_wide_part(int regularisation) {
    const double gradient = 1 / config_["train"]["batch_size"].get<double>();
    const Json optimizer = {{"type", "adagrad"},
                            {"learning_rate", std::array{0.3, 0.1, 0.03}[regularisation + 1]},
                            {"initial_accumulator_value", gradient * gradient / 4}};
    for (const std::string& name : vectors_) {
      Json feature = config_["features"][name];
      Json table = config_["tables"][feature["table"].get<std::string>()];
      feature["column"] = feature.value("column", name);
      table.update({{"dim", outputs_}, {"initializer", "constant"}, {"optimizer", optimizer}});
      if (!table.contains("combiner")) {
        table["combiner"] = "sqrtn";
      }
      if (table.contains("min_count")) {
        table["min_count"] = regularisation > 0 ? table["min_count"] : Json(2);
      }
      terms_.push_back(add_feature(name + "_wide", std::move(feature), std::move(table)));
    }
  }

  void add_pairs() { terms_.push_back(add_layer("pairs", "fm", vectors_)); }

  /// Its numbers go straight to the output.
  void drop_network() {
    terms_.erase(terms_.begin());
    config_["model"] = Json::array();
    for (const std::string& name : vectors_) {
      config_["tables"].erase(config_["features"][name]["table"].get<std::string>());
      config_["features"].erase(name);
    }
    if (!numbers_.empty()) {
      const std::string joined = add_layer("quantities", "concat", numbers_);
      // A small start and a slow pace, beside the ids' weights, which start from zero.
      const std::string line = add_layer("line", "linear", {joined}, {{"units", outputs_}});
      terms_.push_back(add_layer("slope", "mul", {line}, {{"factor", 0.1}}));
      config_["optimizer"]["learning_rate"] = 0.02;
    }
  }

  void regularise_network(int regularisation) {
    config_["model"][1]["dropout"] = regularisation > 0 ? 0.5 : 0;
    for (const std::string& name : regularisation > 0 ? vectors_ : std::vector<std::string>()) {
      config_["features"][name]["dropout"] = 0.2;
    }
  }

  Json finish() && {
    if (terms_.size() > 1 || config_["model"].empty()) {
      add_layer("total", "sum", terms_);
    }
    return std::move(config_);
  }

 private:
  static constexpr int64_t kDim = 16;

  std::string fresh(std::string name) {
    while (!taken_.insert(name).second) {
      name += '_';
    }
    return name;
  }

  std::string add_feature(const std::string& wanted, Json feature, Json table) {
    std::string name = fresh(wanted);
    feature["table"] = name;
    config_["features"][name] = std::move(feature);
    config_["tables"][name] = std::move(table);
    return name;
  }

  std::string add_layer(const std::string& wanted, const char* type,
                        const std::vector<std::string>& inputs,
                        const Json& settings = Json::object()) {
    std::string name = fresh(wanted);
    Json layer = {{"name", name}, {"type", type}, {"inputs", inputs}};
    layer.update(settings);
    config_["model"].push_back(std::move(layer));
    return name;
  }

  Json config_;
  int64_t outputs_;
  std::set<std::string> taken_;
  std::vector<std::string> vectors_;
  std::vector<std::string> numbers_;
  std::vector<std::string> terms_;  // of the output
};

}  // namespace

bool Variation::applies_to(const InitialConfig& initial) const {
  const size_t vectors =
      initial.config["tables"].members().size() + (has_ids ? initial.whole_numbers.size() : 0);
  return (!has_ids || (!initial.whole_numbers.empty() && vectors <= kMostFeatures)) &&
         (!has_wide_part ||
          (vectors > 0 && vectors <= kMostFeatures && initial.outputs <= kMostWideOutputs)) &&
         (!has_pairs || (vectors > 1 && initial.outputs == 1));
}

Json Variation::applied_to(const InitialConfig& initial) const {
  Editor editor(initial);
  if (has_ids) {
    editor.add_ids(initial.whole_numbers);
  }
  if (has_wide_part) {
    editor.add_wide_part(regularisation);
  }
  if (has_pairs) {
    editor.add_pairs();
  }
  if (!has_network) {
    editor.drop_network();
  } else if (regularisation != 0) {
    editor.regularise_network(regularisation);
  }
  return std::move(editor).finish();
}

std::string Variation::description() const {
  return concat(!has_network    ? "a wide part alone"
                : has_wide_part ? "a network and a wide part"
                                : "a network",
                has_pairs ? ", with pairs" : "", has_ids ? ", with whole numbers as ids too" : "",
                regularisation > 0   ? ", regularised more"
                : regularisation < 0 ? ", regularised less"
                                     : "");
}

}  // namespace sparseloom::training
