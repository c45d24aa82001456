#include "training/train/check.h"

#include <sparseloom/detail/format.h>

#include <iomanip>

#include "training/data/log/training_batches.h"
#include "training/model/memory.h"
#include "training/model/optimizer.h"
#include "training/train/loop.h"

namespace sparseloom::training {

std::string describe_rows(const Dataset& dataset) {
  return concat(format_count(dataset.rows(Split::kTrain)), " training, ",
                format_count(dataset.rows(Split::kValid)), " validation and ",
                format_count(dataset.rows(Split::kTest)), " test rows");
}

void check_keys(const Node& config) {
  const Settings settings(config);
  const DataSpec spec(config, task_of(config));
  read_optimizer(config["optimizer"]);
}

std::string check_config(const Node& config) {
  check_keys(config);
  configured_device(config);
  return check_model(config, Dataset(config, task_of(config)), Ranks());
}

std::string check_model(const Node& config, const Dataset& dataset, const Ranks& ranks) {
  const Settings settings(config);
  const Schema& schema = dataset.schema();
  const c10::Device device = configured_device(config, ranks.local_rank());
  Model model(config, schema, {.purpose = Purpose::kChecking});
  const optim::Optimizer optimizer = read_optimizer(config["optimizer"]);
  monitored_metric(config, *make_objective(config, dataset.encoder(), model));

  std::ostringstream text;
  size_t name_width = 8;
  for (const Model::Part& part : model.parts()) {
    name_width = std::max(name_width, part.name.size() + 2);
  }
  const auto print = [&](const Model::Part& part, const std::string& parameters) {
    text << std::left << std::setw(name_width) << part.name + " " << std::setw(16) << part.type
         << std::setw(24) << part.shape << std::right << std::setw(14) << parameters << "\n";
  };
  text << describe_rows(dataset) << "\n\n";
  print({"name", "type", "shape"}, "parameters");
  int64_t table_parameters = 0;
  double table_bytes = 0;
  // A host's memory serves all of its ranks, and a GPU's serves one.
  std::unordered_map<c10::Device, double> taken;
  const auto take = [&](c10::Device place, double bytes) {
    return taken[place] += bytes * (place.is_cpu() ? ranks.local_size() : 1);
  };
  for (const TablePlan& table : model.tables()) {
    const int64_t count = table.rows * table.config->dim;
    print({table.config->name, "table", concat("[", table.rows, ", ", table.config->dim, "]")},
          format_count(count));
    table_parameters += count;
    table_bytes += table.bytes;
    const int64_t sharers = table.config->placement == Placement::Replicated ? 1 : ranks.size();
    if (!table.config->allocator && !table.config->dynamic) {
      const c10::Device place = table.config->on_host ? c10::kCPU : device;
      check_fits(config["tables"][table.config->name], "the tables",
                 take(place, table.bytes / sharers),
                 R"(lower "dim" or "hash_buckets", set "memory": "mapped", or train on more hosts)",
                 place);
    }
  }
  for (const Model::Part& part : model.parts()) {
    print(part, format_count(part.parameters));
  }

  const int64_t dense = model.dense_parameters();
  const double dense_bytes = dense * bytes_per_parameter(optimizer);
  const int64_t rows = schema.has_graph
                           ? dataset.graph().nodes.size
                           : std::min(settings.batch_size, dataset.rows(Split::kTrain));
  // Each activation has a gradient. Each negative takes a score, a softmax and a gradient.
  const double share = schema.has_graph ? rows : 1.0 * rows / ranks.size();
  const double items = schema.has_log
                           ? std::min<int64_t>(Contrast(config["loss"]).negatives,
                                               dataset.encoder().encoding()->log->items.nobody())
                           : 0;
  const double negatives = !schema.has_log && task_of(config) == Task::kUnlabeled ? share : items;
  const double batch_bytes =
      (share + items) * 2 * model.activation_bytes() + share * negatives * 3 * sizeof(float);
  check_fits(config["model"], "the tables and layers", take(device, dense_bytes),
             "make the layers smaller", device);
  check_fits(schema.has_graph ? config["model"] : config["train"]["batch_size"], "a step",
             take(device, batch_bytes), "make the batch or the layers smaller", device);
  text << "\nparameters: " << format_count(table_parameters + dense) << " ("
       << format_count(table_parameters) << " in tables, " << format_count(dense) << " in layers)\n"
       << "memory: about " << format_bytes(table_bytes + dense_bytes + batch_bytes) << " ("
       << format_bytes(table_bytes) << " for tables and " << format_bytes(dense_bytes)
       << " for layers, with their optimizers; " << format_bytes(batch_bytes) << " for a batch)\n";
  return text.str();
}

}  // namespace sparseloom::training
