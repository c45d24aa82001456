#include "training/loop/train.h"

#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <sparseloom/core/format.h>

#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "training/data/spec.h"
#include "training/distributed/core_binding.h"
#include "training/loop/loop.h"
#include "training/loop/predictor.h"
#include "training/loop/spin_governor.h"
#include "training/model/optimizer.h"
#include "training/report/page.h"

namespace sparseloom::training {
namespace {

at::Device configured_device(const Node& config, const Ranks& ranks = {}) {
  return choose_device(config["train"]["device"].text_or("auto"), "train.device",
                       ranks.local_rank());
}

Node leaders_json(const Ranks& ranks, const Json& own) {
  return Node(Json::parse(ranks.from_leader(own.dump())));
}

void check_same_command(const Node& config, Start start, const Ranks& ranks) {
  const Node leaders = leaders_json(ranks, {{"config", config.json()}, {"start", start}});
  const std::string difference = first_difference(Node(leaders["config"].json()), config);
  if (!difference.empty() || leaders["start"].integer() != static_cast<int64_t>(start)) {
    throw UserError(difference.empty() ? "--resume or --overwrite" : difference,
                    " differs from rank 0's; every rank needs the same config, paths and flags");
  }
}

/// The leader encodes the rows, so there is one vocabulary. The others open its cache.
Dataset open_dataset(const Node& config, const RunFolder& folder,
                     const std::optional<RunClaim>& claim, const Ranks& ranks) {
  const Task task = task_of(config);
  if (!claim) {
    const auto fingerprint = leaders_json(ranks, {}).json().get<Fingerprint>();
    return {config, task, CacheOptions{folder.cache(), fingerprint, CacheRole::kReader}};
  }
  const CacheRole role = ranks.size() > 1 ? CacheRole::kWriter : CacheRole::kAlone;
  Dataset dataset(config, task, CacheOptions{folder.cache(), claim->fingerprint(), role});
  leaders_json(ranks, claim->fingerprint());
  return dataset;
}

std::string describe_rows(const Dataset& dataset) {
  return concat(format_count(dataset.rows(Split::kTrain)), " training, ",
                format_count(dataset.rows(Split::kValid)), " validation and ",
                format_count(dataset.rows(Split::kTest)), " test rows");
}

/// Evaluates the saved model as `eval` would, and writes the report and the metrics.
std::string finish_run(const Node& config, const RunFolder& folder, const Splits& splits,
                       const std::vector<Node>& history, Predictor predictor, const Ranks& ranks) {
  Results results;
  Json metrics = Json::object();
  for (const auto& [name, split] : {std::pair{"valid", Split::kValid}, {"test", Split::kTest}}) {
    if (splits.rows(split) > 0) {
      const Evaluation evaluation = predictor.evaluate(splits.stream(split));
      std::cerr << concat(name, " at epoch ", predictor.epoch(), ": ", evaluation.summary(), "\n");
      metrics[name] = evaluation.json();
      results.emplace_back(name, evaluation);
    }
  }
  std::string text = metrics.dump(2) + "\n";
  if (!ranks.is_leader()) {
    return text;
  }
  const std::string title = std::filesystem::weakly_canonical(folder.path).filename().string();
  replace_file(folder.report(), report_page(title, config, history, predictor.epoch(), results));
  replace_file(folder.metrics(), text);
  std::cerr << "saved in " + folder.path.string() + "\n";
  return text;
}

}  // namespace

std::string train(const Node& config, const RunFolder& folder, Start start, const Ranks& ranks) {
  const Settings settings(config);
  const at::Device device = configured_device(config, ranks);
  const c10::DeviceGuard on_device(device);
  // The caller may be a Python program that goes on afterwards.
  const auto restore_threads = c10::make_scope_exit([&, before = at::get_num_threads()] {
    if (settings.threads > 0) {
      at::set_num_threads(before);
    }
  });
  if (settings.threads > 0) {
    at::set_num_threads(static_cast<int>(settings.threads));
  }
  ranks.set_timeout(settings.timeout_seconds);
  if (ranks.size() > 1) {
    check_same_command(config, start, ranks);
  }

  std::optional<RunClaim> claim;
  if (ranks.is_leader()) {
    claim.emplace(folder, start, config, data_fingerprint(config, task_of(config)));
  }
  std::string finished =
      ranks.from_leader(claim && claim->is_finished() ? read_file(folder.metrics()) : "");
  if (!finished.empty()) {
    note(folder.path.string() + " is already finished; raise train.epochs to train further");
    return finished;
  }
  const Dataset dataset = open_dataset(config, folder, claim, ranks);
  const SpinGovernor governor;  // First, to count the cores as OpenMP did.
  const CoreBinding binding(device.is_cpu() ? ranks : Ranks());
  const Splits splits(dataset, device, ranks);

  std::vector<Node> history;
  {
    Loop loop(config, dataset.encoder(), splits, folder, device, ranks);
    std::cerr << concat(describe_rows(dataset), ", on ", device,
                        ranks.size() > 1 ? concat(" and ", ranks.size(), " ranks") : "", "\n");
    if (start == Start::kResume) {
      loop.restore();
    }
    if (claim) {
      claim->begin();
      dataset.encoder().save(folder.encoder());
    }
    ranks.from_leader("");  // The others wait until the folder is ready.
    history = loop.run();
  }
  return finish_run(config, folder, splits, history,
                    Predictor(config, dataset.encoder(), folder, device, ranks), ranks);
}

void check_keys(const Node& config) {
  const Settings settings(config);
  const DataSpec spec(config, task_of(config));
  read_optimizer(config["optimizer"]);
}

std::string check_config(const Node& config) {
  const Settings settings(config);
  configured_device(config);
  const Dataset dataset(config, task_of(config));
  const Schema& schema = dataset.schema();
  Model model(config, schema, {.purpose = Purpose::kChecking});
  const optim::Optimizer optimizer = read_optimizer(config["optimizer"]);
  monitored_metric(config, *make_objective(config, schema, model));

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
  for (const TablePlan& table : model.tables()) {
    const int64_t count = table.rows * table.config->dim;
    print({table.config->name, "table", concat("[", table.rows, ", ", table.config->dim, "]")},
          format_count(count));
    table_parameters += count;
    table_bytes += table.bytes;
  }
  for (const Model::Part& part : model.parts()) {
    print(part, format_count(part.parameters));
  }

  // A step holds a copy and a gradient of each dense parameter, and a gradient of each activation.
  const int64_t dense = model.dense_parameters();
  const double dense_bytes = 3.0 * dense * sizeof(float) + slot_bytes(optimizer, 1, dense);
  const int64_t rows = schema.has_graph
                           ? dataset.graph().nodes.size
                           : std::min(settings.batch_size, dataset.rows(Split::kTrain));
  const double batch_bytes = 2 * rows * model.activation_bytes();
  text << "\nparameters: " << format_count(table_parameters + dense) << " ("
       << format_count(table_parameters) << " in tables, " << format_count(dense) << " in layers)\n"
       << "memory: about " << format_bytes(table_bytes + dense_bytes + batch_bytes) << " ("
       << format_bytes(table_bytes) << " for tables and " << format_bytes(dense_bytes)
       << " for layers, with their optimizers; " << format_bytes(batch_bytes) << " for a batch)\n";
  return text.str();
}

}  // namespace sparseloom::training
