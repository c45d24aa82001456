#include "training/init/log_model.h"

#include <bit>
#include <nlohmann/json.hpp>

namespace sparseloom::training {
namespace {

/// From this many on, wider vectors gain more than they overfit.
constexpr int64_t kManyRows = 250'000;

class Layers {
 public:
  Layers(Json& config, LogParts& parts, int64_t width)
      : config_(config), parts_(parts), width_(width) {}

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
      terms.push_back(add(side + "_measures", "linear", {joined}, {{"units", width_}}));
    }
    return terms.size() > 1 ? add(side + "_vector", "sum", terms) : vector;
  }

 private:
  Json& config_;
  LogParts& parts_;
  int64_t width_;
};

/// Whether the times put most users' rows in any order, as those of one basket do not.
bool has_order(const Timelines& timelines) {
  int64_t balance = 0;
  for (size_t index = 0; index < timelines.chunks(); ++index) {
    const Timelines::Chunk chunk = timelines.read(index);
    for (int32_t user = chunk.first_user; user < chunk.end_user(); ++user) {
      if (const Timeline timeline = chunk[user]; timeline.items.size() > 1) {
        balance += timeline.first_time < timeline.last_time ? 1 : -1;
      }
    }
  }
  return balance >= 0;
}

double to_hundredths(double value) { return std::round(100 * value) / 100; }

}  // namespace

void choose_log_model(Json& config, const Encoding& encoding, LogParts& parts) {
  const Log& log = *encoding.log;
  const bool is_sequence = encoding.schema.sequence_length > 0 && has_order(log.timelines);
  if (!is_sequence && encoding.schema.sequence_length > 0) {
    note("most users' rows all have one time, so they are read as sets");
    config["data"]["log"]["ordered"] = false;
  }
  const int64_t rows = log.rows[0];
  const auto items = static_cast<double>(std::ranges::count_if(log.items.counts, std::identity()));
  const int64_t width = rows < kManyRows ? 64 : 128;
  for (Json& table : config["tables"]) {
    table["dim"] = width;
    table["initializer"] = {{"type", "normal"}, {"scale", 0.02}};
  }
  // Without its id, an item must stand on its attributes, as a new one does.
  config["tables"][parts.item]["unseen_rate"] = parts.item_attributes.empty() ? 0 : 0.1;

  Layers layers(config, parts, width);
  const std::string item = layers.with_attributes(parts.item, parts.item_attributes, "item");
  // With few rows for each item, a transformer would learn them by heart.
  const double dropout =
      to_hundredths(std::clamp(std::sqrt(2.5 * items / static_cast<double>(rows)), 0.1, 0.5));
  const std::string taste = is_sequence
                                ? layers.add("taste", "transformer", {"history", item},
                                             {{"blocks", 2}, {"heads", 2}, {"dropout", dropout}})
                                : layers.add("taste", "matmul", {"history", item});
  const std::string user = layers.with_attributes(taste, parts.user_attributes, "user");
  // Cosines need a lower temperature to single out one of more items, or the next one.
  const double temperature =
      is_sequence ? 0.07 : to_hundredths(std::clamp(2 * std::pow(items, -0.3), 0.05, 0.2));
  config["loss"] = {{"type", "sampled_softmax"},
                    {"query", layers.add("user_direction", "normalize", {user})},
                    {"item", layers.add("item_direction", "normalize", {item})},
                    {"temperature", temperature},
                    {"negatives", 1024}};
  config["optimizer"] = {{"type", "adam"}, {"learning_rate", is_sequence ? 0.005 : 0.01}};
  const uint64_t batch_size = std::bit_floor<uint64_t>(rows / (is_sequence ? 48 : 64));
  config["train"] = {{"epochs", is_sequence ? 30 : 40},
                     {"patience", 10},
                     {"schedule", "linear"},
                     {"batch_size", std::clamp<uint64_t>(batch_size, 32, 8192)},
                     {"seed", 0}};
}

}  // namespace sparseloom::training
