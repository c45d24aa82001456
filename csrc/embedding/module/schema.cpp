#include "csrc/embedding/module/schema.h"

namespace sparseloom {
namespace {

void check_feature(const std::string& name, const FeatureConfig& feature) {
  const int64_t length = feature.max_sequence_length;
  TORCH_CHECK(feature.table != nullptr, "feature \"", name, "\" has no table");
  TORCH_CHECK(length >= 0 && length < INT32_MAX, "feature \"", name,
              "\": max_sequence_length must be in the range [0, 2^31), but is ", length);
  TORCH_CHECK(feature.pooled || length == 0, "feature \"", name,
              "\" cannot be both unpooled and a sequence");
  TORCH_CHECK(feature.ids_per_batch >= 0 && feature.ids_per_batch < INT32_MAX, "feature \"", name,
              "\": ids_per_batch must be in the range [0, 2^31), but is ", feature.ids_per_batch);
}

}  // namespace

Schema Schema::of(const FeatureConfigs& features, const optim::Optimizer& default_optimizer) {
  Schema schema;
  std::vector<const TableConfig*> distinct;
  for (const auto& [name, feature] : features) {
    check_feature(name, feature);
    const size_t table = std::ranges::find(distinct, feature.table.get()) - distinct.begin();
    if (table == distinct.size()) {
      distinct.push_back(feature.table.get());
      schema.lookups.push_back(0);
    }
    schema.lookups[table] += feature.ids_per_batch;
    const Feature numbered{name, table, feature.max_sequence_length, feature.pooled};
    TORCH_CHECK(schema.features.emplace(name, numbered).second, "two features are named \"", name,
                "\"");
  }
  for (const TableConfig* given : distinct) {
    TableConfig config = *given;
    config.name = config.name.empty() ? c10::str("table_", schema.tables.size()) : config.name;
    TORCH_CHECK(std::ranges::count(schema.tables, config.name, &TableConfig::name) == 0,
                "two different tables are named \"", config.name,
                "\"; features that share a table must hold the same TableConfig");
    schema.tables.push_back(checked_table(std::move(config), default_optimizer));
  }
  return schema;
}

}  // namespace sparseloom
