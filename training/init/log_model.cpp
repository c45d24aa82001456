#include "training/init/log_model.h"

#include <bit>
#include <nlohmann/json.hpp>

namespace sparseloom::training {
namespace {

constexpr int64_t kWidth = 64;

class Layers {
 public:
  Layers(Json& config, LogParts& parts) : config_(config), parts_(parts) {}

  std::string add(const std::string& wanted, const char* type,
                  const std::vector<std::string>& inputs, const Json& settings = Json::object()) {
    std::string name = parts_.fresh_name(wanted);
    Json layer = {{"name", name}, {"type", type}, {"inputs", inputs}};
    layer.update(settings);
    config_["model"].push_back(std::move(layer));
    return name;
  }

  /// The sum of a vector and of what the attributes say. Tables are as wide as it, and numbers are
  /// mapped to that width.
  std::string with_attributes(const std::string& vector, const std::vector<std::string>& attributes,
                              const std::string& side) {
    std::vector<std::string> terms = {vector}, numbers;
    for (const std::string& name : attributes) {
      (config_["features"][name].contains("table") ? terms : numbers).push_back(name);
    }
    if (!numbers.empty()) {
      const std::string joined =
          numbers.size() > 1 ? add(side + "_numbers", "concat", numbers) : numbers[0];
      terms.push_back(add(side + "_measures", "linear", {joined}, {{"units", kWidth}}));
    }
    return terms.size() > 1 ? add(side + "_vector", "sum", terms) : vector;
  }

 private:
  Json& config_;
  LogParts& parts_;
};

}  // namespace

void choose_log_model(Json& config, const Encoding& encoding, LogParts& parts) {
  const Log& log = *encoding.log;
  const bool is_sequence = encoding.schema.sequence_length > 0;
  for (Json& table : config["tables"]) {
    table["dim"] = kWidth;
    table["initializer"] = {{"type", "normal"}, {"scale", 0.02}};
  }
  config["tables"][parts.item]["unseen_rate"] = parts.item_attributes.empty() ? 0 : 0.1;
  Layers layers(config, parts);
  std::string item = layers.with_attributes(parts.item, parts.item_attributes, "item");
  std::string query = is_sequence ? layers.add("taste", "transformer", {"history", item},
                                               {{"blocks", 2}, {"heads", 2}, {"dropout", 0.5}})
                                  : layers.add("taste", "matmul", {"history", item});
  query = layers.with_attributes(query, parts.user_attributes, "user");
  if (!is_sequence) {
    query = layers.add("user_direction", "normalize", {query});
    item = layers.add("item_direction", "normalize", {item});
  }
  config["loss"] = {{"type", "sampled_softmax"},
                    {"query", query},
                    {"item", item},
                    {"temperature", is_sequence ? 1 : 0.1},
                    {"negatives", 2048}};
  config["optimizer"] = {{"type", "adam"}, {"learning_rate", 0.002}};
  config["train"] = {
      {"epochs", 100},
      {"patience", 5},
      {"batch_size", std::clamp<uint64_t>(std::bit_floor<uint64_t>(log.rows[0] / 64), 64, 4096)},
      {"seed", 0}};
}

}  // namespace sparseloom::training
