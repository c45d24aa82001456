#include "training/cli/commands.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <arrow/util/config.h>
#include <torch/version.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "training/config/load.h"
#include "training/data/preview.h"
#include "training/init/init.h"
#include "training/serve/predictor.h"
#include "training/train/check.h"
#include "training/train/settings.h"
#include "training/train/train.h"

namespace sparseloom::training {
namespace {

Predictor open_run(const Arguments& arguments) {
  return Predictor::open({arguments.operand}, arguments.value("device", "auto"));
}

Request request_of(const Arguments& arguments) {
  return {.data = arguments.value("data"),
          .edges = arguments.value("edges"),
          .output = arguments.value("output"),
          .copy_columns = arguments.list("copy"),
          .encoding = arguments.value("encoding"),
          .split = arguments.value("split")};
}

std::vector<std::string> overrides_of(const Arguments& arguments) {
  std::vector<std::string> overrides = arguments.values("set");
  if (arguments.has("encoding")) {
    overrides.push_back("data.encoding=" + Node(arguments.value("encoding")).dump());
  }
  return overrides;
}

void run_init(const Arguments& arguments) {
  const InitialConfig initial = initial_config({.file = arguments.operand,
                                                .label = arguments.value("label"),
                                                .edges = arguments.value("edges"),
                                                .node = arguments.value("node"),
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
  std::cout << initial.text();
}

void run_check(const Arguments& arguments) {
  std::cout << check_config(load_config(arguments.operand, overrides_of(arguments)));
}

void run_preview(const Arguments& arguments) {
  const int64_t rows = arguments.positive_integer("rows", 5);
  const Node config = load_config(arguments.operand, overrides_of(arguments));
  preview_rows(Dataset(config, task_of(config)), rows, std::cout);
}

void run_train(const Arguments& arguments) {
  if (arguments.has("resume") && arguments.has("overwrite")) {
    throw UserError("--resume and --overwrite exclude each other");
  }
  const std::filesystem::path file = arguments.operand;
  const Start start = arguments.has("resume")      ? Start::kResume
                      : arguments.has("overwrite") ? Start::kOverwrite
                                                   : Start::kNew;
  std::cout << train(load_config(file, overrides_of(arguments)),
                     {arguments.value("out", "runs" / file.stem())}, start, arguments.ranks);
}

void run_eval(const Arguments& arguments) {
  std::cout << open_run(arguments).evaluate(request_of(arguments)).json().dump() << "\n";
}

void run_predict(const Arguments& arguments) { open_run(arguments).predict(request_of(arguments)); }

void run_recommend(const Arguments& arguments) {
  open_run(arguments).recommend(request_of(arguments), arguments.positive_integer("k", 0));
}

void run_export(const Arguments& arguments) {
  Predictor::open({arguments.operand}, "cpu")
      .export_table(arguments.value("table"), arguments.value("output"), arguments.has("int8"));
}

void run_info(const Arguments& /*arguments*/) {
  std::cout << "sparseloom: " SPARSELOOM_VERSION "\ntorch: " TORCH_VERSION
               "\narrow: " ARROW_VERSION_STRING "\ninstruction set: "
            << at::get_cpu_capability() << "\nthreads: " << at::get_num_threads()
#ifdef SPARSELOOM_CUDA
            << "\nCUDA kernels: built"
#else
            << "\nCUDA kernels: not built"
#endif
            << "\ndevices: cpu";
  for (int64_t index = 0; index < gpu_count(); ++index) {
    std::cout << ", cuda:" << index;
  }
  std::cout << "\n";
}

}  // namespace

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

  static const std::vector<Command> commands = {
      {"init",
       "FILE",
       "Prints a working config for a data file.",
       {{"label", "COLUMN", "the column to predict", Use::required},
        {"edges", "FILE", "makes the rows the nodes of a graph with these edges"},
        {"node", "COLUMN", "the ids by which the edges name nodes; found if not given"},
        {"ignore", "COLUMNS", "columns to leave out, with commas", Use::repeated},
        {"keep", "COLUMNS", "suspect columns to use anyway, with commas; * for all", Use::repeated},
        {"test", "FILE", "rows for the final figures"},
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
       run_eval},
      {"predict",
       "RUN",
       "Writes a prediction for each row, in order.",
       {kData, kOutput, kCopy, kEdges, kEncoding, kDevice},
       run_predict},
      {"recommend",
       "RUN",
       "Writes a two-tower model's best items for each row.",
       {kData,
        kOutput,
        {"k", "COUNT", "items for each row; the loss's k by default"},
        kCopy,
        kEncoding,
        kDevice},
       run_recommend},
      {"export",
       "RUN",
       "Writes a table's vectors with their ids.",
       {{"table", "NAME", "one of the config's tables", Use::required},
        kOutput,
        {"int8", nullptr, "one byte for each number, with a scale and an offset for each row"}},
       run_export},
      {"info", nullptr, "Prints versions, instruction set, threads and devices.", {}, run_info},
  };
  return commands;
}

}  // namespace sparseloom::training
