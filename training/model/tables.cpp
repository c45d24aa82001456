#include "training/model/tables.h"

#include <ATen/ATen.h>

#include "training/io/storage/files.h"
#include "training/model/optimizer.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kMaxDim = 1 << 14;
constexpr int64_t kDynamicRowsToReserve = 1024;

Initializer read_initializer(const Node& config) {
  const Node options = options_of(config).allow_keys({"type", "mean", "scale"});
  const std::string type =
      (options ? options["type"] : config)
          .choice_or("truncated_normal", {"truncated_normal", "normal", "uniform", "constant"});
  Initializer initializer{.kind = Initializer::kind_named(type),
                          .mean = options["mean"].number_or(0)};
  if (options["scale"]) {
    initializer.scale = options["scale"].number(0);
  }
  return initializer;
}

DynamicConfig read_dynamic(const Node& config) {
  config.allow_keys({"admit_after", "capacity"});
  DynamicConfig dynamic{.admit_after = config["admit_after"].integer_or(1, 1, 1 << 30)};
  if (config["capacity"]) {
    dynamic.capacity = config["capacity"].integer(1);
  }
  return dynamic;
}

TableAllocator mapping_into(const std::filesystem::path& folder) {
  return [folder](const std::string&, at::IntArrayRef sizes, at::ScalarType dtype) {
    const std::shared_ptr<void> memory =
        map_scratch_file(folder, c10::multiply_integers(sizes) * c10::elementSize(dtype));
    return TableMemory{at::from_blob(memory.get(), sizes, [memory](void*) {}, at::dtype(dtype))};
  };
}

void read_placement(const Node& config, const Ranks& ranks, TableConfig& table) {
  table.placement = placement_named(
      config["placement"].choice_or("auto", {"auto", "replicated", "whole", "rows"}));
  if (const Node rank = config["rank"]) {
    if (table.placement == Placement::Replicated || table.placement == Placement::Rows) {
      rank.fail("only a whole table lives on one rank");
    }
    // The same config must serve on fewer ranks.
    table.rank = rank.integer(0) % ranks.size();
  }
}

TablePlan plan_table(const Node& config, const TableInfo& info, const optim::Optimizer& fallback,
                     const ModelOptions& options) {
  config.allow_keys({"dim", "combiner", "initializer", "optimizer", "dtype", "frozen", "pretrained",
                     "memory", "dynamic", "placement", "rank", "unseen_rate"},
                    kVocabularyKeys);
  const std::string dtype =
      config["dtype"].choice_or("float32", {"float32", "bfloat16", "float16"});
  const std::string memory = config["memory"].choice_or("device", {"device", "host", "mapped"});
  TableConfig table{
      .vocabulary_size = info.rows,
      .dim = config["dim"].integer(1, kMaxDim),
      .combiner = combiner_named(config["combiner"].choice_or("mean", {"sum", "mean", "sqrtn"})),
      .name = info.name,
      .initializer = read_initializer(config["initializer"]),
      .optimizer = config["optimizer"] ? read_optimizer(config["optimizer"]) : fallback,
      .dtype = dtype == "float32"    ? at::kFloat
               : dtype == "bfloat16" ? at::kBFloat16
                                     : at::kHalf,
      .frozen = config["frozen"].boolean_or(false),
      .padding_id = info.padding_row,
      .on_host = memory != "device"};
  read_placement(config, options.ranks, table);
  if (memory == "mapped") {
    table.allocator = mapping_into(options.scratch_folder);
  }

  TablePlan plan{.rows = info.rows};
  if (config["dynamic"]) {
    if (table.allocator) {
      config["dynamic"].fail("a table that grows cannot be mapped");
    }
    table.dynamic = read_dynamic(config["dynamic"]);
    plan.rows = std::min(info.rows, table.dynamic->capacity.value_or(info.rows));
    table.vocabulary_size = std::min(plan.rows, kDynamicRowsToReserve);
  }
  plan.bytes = static_cast<double>(plan.rows) * table.dim * c10::elementSize(table.dtype) +
               slot_bytes(*table.optimizer, plan.rows, table.dim);

  if (options.purpose != Purpose::kTraining) {
    table.initializer = {.kind = Initializer::Kind::Constant};
    table.optimizer = optim::SGD{};
  }
  if (options.purpose == Purpose::kChecking) {
    table.vocabulary_size = 1;
  }
  plan.config = std::make_shared<TableConfig>(std::move(table));
  return plan;
}

}  // namespace

std::vector<TablePlan> plan_tables(const Node& config, const Schema& schema,
                                   const ModelOptions& options) {
  const optim::Optimizer fallback = read_optimizer(config["optimizer"]);
  std::vector<TablePlan> plans;
  plans.reserve(schema.tables.size());
  for (const TableInfo& info : schema.tables) {
    plans.push_back(plan_table(config["tables"][info.name], info, fallback, options));
  }
  return plans;
}

}  // namespace sparseloom::training
