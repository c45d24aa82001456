#include "training/cli/commands.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <arrow/util/config.h>
#include <torch/version.h>

#include <nlohmann/json.hpp>

#include "training/config/console.h"
#include "training/config/load.h"
#include "training/data/preview.h"
#include "training/init/contest/contest.h"
#include "training/serve/predictor.h"
#include "training/train/check.h"
#include "training/train/refit.h"
#include "training/train/settings.h"

namespace sparseloom::training {
namespace {

Request request_of(const Arguments& arguments) {
  return {.data = arguments.input("data"),
          .edges = arguments.value("edges"),
          .output = {arguments.value("output"), arguments.output},
          .copy_columns = arguments.list("copy"),
          .encoding = arguments.value("encoding"),
          .split = arguments.value("split"),
          .k = arguments.positive_integer("k", 0),
          .history = arguments.input("history"),
          .candidates = arguments.input("candidates"),
          .includes_seen = arguments.has("include-seen"),
          .side = arguments.value("of")};
}

std::vector<std::string> overrides_of(const Arguments& arguments) {
  std::vector<std::string> overrides = arguments.values("set");
  if (arguments.has("encoding")) {
    overrides.push_back("data.encoding=" + Node(arguments.value("encoding")).dump());
  }
  if (arguments.has("from")) {
    overrides.push_back("train.from=" + Node(arguments.value("from")).dump());
  }
  if (arguments.has("refit")) {
    overrides.emplace_back("train.refit=true");
  }
  return overrides;
}

void run_init(const Arguments& arguments, std::ostream& out) {
  InitialConfig initial = initial_config({.file = arguments.operand,
                                          .label = arguments.value("label"),
                                          .edges = arguments.value("edges"),
                                          .node = arguments.value("node"),
                                          .user = arguments.value("user"),
                                          .item = arguments.value("item"),
                                          .time = arguments.value("time"),
                                          .users = arguments.value("users"),
                                          .items = arguments.value("items"),
                                          .ignore = arguments.values("ignore"),
                                          .keep = arguments.values("keep"),
                                          .test = arguments.value("test"),
                                          .columns = arguments.values("columns"),
                                          .overrides = overrides_of(arguments)});
  check_keys(initial.config);
  if (initial.has_unread_rows) {
    // Reading the rows as `train` will finds what only a --set or another file can mend.
    const Dataset rows(initial.config, task_of(initial.config));
  }
  const bool has_own_model =
      std::ranges::any_of(arguments.values("set"), [](const std::string& setting) {
        return !setting.starts_with("data.") && !setting.starts_with("train.");
      });
  if (!arguments.has("quick") && !has_own_model) {
    initial.config = hold_contest(initial);
  }
  out << initial.text();
}

void run_check(const Arguments& arguments, std::ostream& out) {
  out << check_config(load_config(arguments.operand, overrides_of(arguments)));
}

void run_preview(const Arguments& arguments, std::ostream& out) {
  const int64_t rows = arguments.positive_integer("rows", 5);
  const Node config = load_config(arguments.operand, overrides_of(arguments));
  preview_rows(Dataset(config, task_of(config)), rows, out);
}

void run_train(const Arguments& arguments, std::ostream& out) {
  if (arguments.has("resume") && arguments.has("overwrite")) {
    throw UserError("--resume and --overwrite exclude each other");
  }
  const std::filesystem::path file = arguments.operand;
  const Start start = arguments.has("resume")      ? Start::kResume
                      : arguments.has("overwrite") ? Start::kOverwrite
                                                   : Start::kNew;
  const Node config = load_config(file, overrides_of(arguments));
  const std::string metrics = train_and_refit(
      config, {arguments.value("out", "runs" / file.stem())}, start, arguments.ranks);
  out << metrics << std::flush;
  if (const std::string verdict = verdict_on(metrics, config); !verdict.empty()) {
    say(verdict + "\n");
  }
}

void run_serving(const Arguments& arguments, std::ostream& out) {
  const auto run =
      Predictor::open({arguments.operand},
                      arguments.value("device", arguments.command == "export" ? "cpu" : "auto"));
  out << serve(*run, arguments);
}

void run_info(const Arguments& /*arguments*/, std::ostream& out) {
  out << "sparseloom: " SPARSELOOM_VERSION "\ntorch: " TORCH_VERSION
         "\narrow: " ARROW_VERSION_STRING "\ninstruction set: "
      << at::get_cpu_capability() << "\nthreads: " << at::get_num_threads()
#ifdef SPARSELOOM_CUDA
      << "\nCUDA kernels: built"
#else
      << "\nCUDA kernels: not built"
#endif
      << "\ndevices: cpu";
  for (int64_t index = 0; index < gpu_count(); ++index) {
    out << ", cuda:" << index;
  }
  out << "\n";
}

}  // namespace

std::string serve(Predictor& run, const Arguments& arguments) {
  const Request request = request_of(arguments);
  if (arguments.command == "export") {
    run.export_table(arguments.value("table"), request.output, arguments.has("int8"));
    return "";
  }
  for (const char* flag : {"data", "history", "candidates"}) {
    if (arguments.input(flag).empty() &&
        (arguments.has(flag) || flag == std::string_view("data"))) {
      throw UserError("--", flag, " must name a file");
    }
  }
  if (arguments.command == "eval") {
    return run.evaluate(request).json().dump() + "\n";
  }
  static const std::map<std::string, void (Predictor::*)(const Request&)> kWriters = {
      {"predict", &Predictor::predict},
      {"recommend", &Predictor::recommend},
      {"similar", &Predictor::similar},
      {"embed", &Predictor::embed}};
  (run.*kWriters.at(arguments.command))(request);
  return "";
}

const std::vector<Command>& all_commands() {
  constexpr Flag kSet{"set", "KEY=VALUE", "changes a dotted key of the config; null removes it",
                      Use::repeated};
  constexpr Flag kData{"data", "FILE", "the rows: a file, a folder or a glob", Use::required};
  constexpr Flag kOutput{"output", "FILE",
                         "a .csv, .tsv or .parquet file, or - for standard output", Use::required};
  constexpr Flag kCopy{"copy", "COLUMNS", "input columns to repeat in the output, with commas",
                       Use::repeated};
  constexpr Flag kEdges{"edges", "FILE", "for a graph: other edges than those of training"};
  constexpr Flag kEncoding{"encoding", "NAME",
                           "of text files that are not UTF-8, such as WINDOWS-1252"};
  constexpr Flag kDevice{"device", "DEVICE", "auto (the default), cpu, cuda or cuda:N"};
  constexpr Flag kCount{"k", "COUNT", "items for each row; the loss's k by default"};
  constexpr Flag kHistory{"history", "LOG", "fresh rows, which follow those of the run's log"};
  constexpr Flag kCandidates{"candidates", "FILE", "the only items to list"};

  static const std::vector<Command> commands = {
      {"init",
       "FILE",
       "Prints a working config for a data file.",
       {{"label", "COLUMN", "the column to predict"},
        {"user", "COLUMN", "with --item, and no label: makes the rows a log of who took what"},
        {"item", "COLUMN", "the log's column of items"},
        {"time", "COLUMN", "puts each user's rows of the log in order"},
        {"users", "FILE", "a row of attributes for each user of the log"},
        {"items", "FILE", "a row of attributes for each item, also for those that the log lacks"},
        {"edges", "FILE", "makes the rows the nodes of a graph with these edges"},
        {"node", "COLUMN", "the ids by which the edges name nodes; found if not given"},
        {"ignore", "COLUMNS", "columns to leave out, with commas", Use::repeated},
        {"keep", "COLUMNS", "suspect columns to use anyway, with commas; * for all", Use::repeated},
        {"test", "FILE", "rows for the final figures"},
        {"quick", nullptr, "skips the contest among a few models"},
        {"columns", "NAMES", "the columns of a file without a header, with commas", Use::repeated},
        kSet,
        kEncoding},
       run_init},
      {"check",
       "CONFIG",
       "Checks a config against its data, and describes the model.",
       {kSet, kEncoding},
       run_check},
      {"preview",
       "CONFIG",
       "Prints rows as the model will see them, as JSON Lines.",
       {kSet, kEncoding, {"rows", "COUNT", "how many of each split; 5 by default"}},
       run_preview},
      {"train",
       "CONFIG",
       "Trains a model into a run folder, and prints its metrics.",
       {kSet,
        kEncoding,
        {"out", "RUN", "the run folder; runs/ and the config's name by default"},
        {"from", "RUN", "starts from the weights, optimizers and ids of an earlier run"},
        {"refit", nullptr, "trains again with the validation rows, for as long as they chose"},
        {"resume", nullptr, "goes on from the folder's checkpoint, if it has one"},
        {"overwrite", nullptr, "replaces the run in the folder"}},
       run_train},
      {"eval",
       "RUN",
       "Prints a run's metrics on labelled rows, as JSON.",
       {kData,
        kEdges,
        {"split", "SPLIT", "for rows that have splits: train, valid or test (the default)"},
        kEncoding,
        kDevice},
       run_serving},
      {"predict",
       "RUN",
       "Writes a prediction for each row, in order.",
       {kData, kOutput, kCopy, kEdges, kHistory, kEncoding, kDevice},
       run_serving},
      {"recommend",
       "RUN",
       "Writes the best items for each row's user.",
       {kData,
        kOutput,
        kCount,
        kHistory,
        kCandidates,
        {"include-seen", nullptr, "also lists items that the user already has"},
        kCopy,
        kEncoding,
        kDevice},
       run_serving},
      {"similar",
       "RUN",
       "Writes the nearest items to each row's item.",
       {kData, kOutput, kCount, kCandidates, kCopy, kEncoding, kDevice},
       run_serving},
      {"embed",
       "RUN",
       "Writes a vector for each row's user, item or node.",
       {kData,
        kOutput,
        {"of", "SIDE", "user or item, if the rows have both"},
        kHistory,
        kCopy,
        kEdges,
        kEncoding,
        kDevice},
       run_serving},
      {"export",
       "RUN",
       "Writes a table's vectors with their ids.",
       {{"table", "NAME", "one of the config's tables", Use::required},
        kOutput,
        {"int8", nullptr, "one byte for each number, with a scale and an offset for each row"}},
       run_serving},
      {"info", nullptr, "Prints versions, instruction set, threads and devices.", {}, run_info},
  };
  return commands;
}

}  // namespace sparseloom::training
