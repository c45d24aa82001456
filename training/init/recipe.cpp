#include "training/init/recipe.h"

#include <algorithm>
#include <bit>

#include "training/init/held_out.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kDim = 16;
constexpr int64_t kHashBuckets = 1 << 20;
/// With more, a table of buckets for each would outweigh the rest of the model.
constexpr int64_t kMostSingleNumbers = 200;
/// All of a graph's rows are in memory at once.
constexpr int64_t kMostSingleNumbersOfNodes = 20;
/// Later rows bring many new users and items.
constexpr double kUnseenRateOverTime = 0.1;

}  // namespace

void Recipe::add(const std::vector<std::pair<const ColumnProfile*, ColumnRole>>& columns,
                 const ColumnProfile* time) {
  const int64_t numbers = std::ranges::count(columns, ColumnRole::kNumber,
                                             [](const auto& each) { return each.second.kind; });
  for (const auto& [column, role] : columns) {
    if (role.kind == ColumnRole::kNumber) {
      add_number(*column, role,
                 numbers > (is_graph_ ? kMostSingleNumbersOfNodes : kMostSingleNumbers));
    } else if (role.kind == ColumnRole::kVector) {
      // Standardising would blow up the rare words of a text's vector.
      Json& feature =
          features_[column->name] = {{"type", "vector"},
                                     {"length", role.length},
                                     {"transform", role.is_large ? "standardize" : "none"}};
      if (!role.separator.empty() && !role.brackets) {
        feature["separator"] = role.separator;
      }
    } else if (role.kind == ColumnRole::kDate) {
      // The year of a later row is new, and so is its month, unless months have come round.
      const Json parts = column != time                ? Json{"year", "month", "weekday", "hour"}
                         : years_spanned(*column) >= 2 ? Json{"month", "weekday", "hour"}
                                                       : Json::array({"weekday", "hour"});
      add_with_table(column->name, {{"type", "date"}, {"parts", parts}});
    } else {
      add_ids(*column, role, time != nullptr);
    }
  }
}

void Recipe::add_number(const ColumnProfile& column, const ColumnRole& role, bool is_one_of_many) {
  std::string& group = groups_[role.heavy_tailed ? 1 : 0];
  if (is_one_of_many && group.empty()) {
    group = fresh_name(role.heavy_tailed ? "logarithms" : "numbers");
  }
  Json& feature = features_[is_one_of_many ? group : column.name];
  feature["type"] = "number";
  if (role.heavy_tailed) {
    feature["transform"] = "log";
  }
  if (is_one_of_many) {
    feature["columns"].push_back(column.name);
  } else if (column.values.size() > 2 || column.missing > 0) {
    add_with_table(fresh_name(column.name + "_bucket"),
                   {{"type", "buckets"}, {"column", column.name}});
  }
}

void Recipe::add_ids(const ColumnProfile& column, const ColumnRole& role, bool is_for_later_rows) {
  Json feature = Json::object();
  if (role.kind == ColumnRole::kBag) {
    feature = role.separator.empty() ? Json{{"type", "bag"}} : Json{{"separator", role.separator}};
  }
  if (role.brackets) {
    feature["brackets"] = true;
  }
  if (!role.weights.empty()) {
    feature["weights"] = role.weights;
  }
  add_with_table(column.name, std::move(feature));
  Json& table = tables_[column.name];
  if (!role.weights.empty()) {
    table["combiner"] = "sqrtn";
  }
  // Counting stops only when there are very many values.
  if (role.kind == ColumnRole::kId && rows_ >= 2 * kHashBuckets &&
      column.counted + column.missing < rows_ / 2) {
    table["hash_buckets"] = kHashBuckets;
    return;
  }
  if (const int64_t min_count = std::min<int64_t>(rows_ / 500, 10); min_count > 1) {
    table["min_count"] = min_count;
  }
  if (is_for_later_rows) {
    table["unseen_rate"] = kUnseenRateOverTime;
  }
}

void Recipe::add_with_table(const std::string& name, Json feature) {
  tables_[name] = {{"dim", kDim}, {"initializer", {{"type", "normal"}, {"scale", 0.02}}}};
  feature["table"] = name;
  features_[name] = std::move(feature);
}

std::string Recipe::fresh_name(std::string name) {
  while (!names_.insert(name).second) {
    name += '_';
  }
  return name;
}

/// Embeddings and numbers into one small network, stopped early on the validation rows.
void Recipe::write(Json& config, const LabelRole& label) {
  Json inputs = Json::array();
  for (const auto& feature : features_.items()) {
    inputs.push_back(feature.key());
  }
  config["tables"] = tables_;
  config["features"] = features_;
  const std::string joined = fresh_name("joined");
  const Json outputs = label.task == Task::kMulticlass ? Json("classes") : Json(1);
  config["model"] = {{{"name", joined}, {"type", "concat"}, {"inputs", inputs}},
                     {{"name", fresh_name("output")},
                      {"type", "mlp"},
                      {"inputs", {joined}},
                      {"units", {128, 64, outputs}},
                      {"dropout", 0.2}}};
  config["loss"] = label.task == Task::kRegression ? "mean_squared_error"
                   : label.task == Task::kBinary   ? "binary_cross_entropy"
                                                   : "cross_entropy";
  config["optimizer"] = {{"type", "adam"}, {"learning_rate", 0.001}};
  // An epoch has enough steps to learn from, and few enough to stop before it overfits.
  const auto batch_size = std::clamp<uint64_t>(std::bit_floor<uint64_t>(rows_ / 64), 16, 4096);
  config["train"] = {{"epochs", 100},
                     {"patience", rows_ < 2000 ? 10 : 3},
                     {"batch_size", batch_size},
                     {"seed", 0}};
}

}  // namespace sparseloom::training
