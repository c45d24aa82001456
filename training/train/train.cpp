#include "training/train/train.h"

#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <nlohmann/json.hpp>

#include "training/config/console.h"
#include "training/serve/predictor.h"
#include "training/train/check.h"
#include "training/train/loop.h"
#include "training/train/report/page.h"

namespace sparseloom::training {
namespace {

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

/// What a run that goes on has learned. If that file is lost, the same data gives it again.
std::shared_ptr<const Encoding> learned_before(const RunFolder& folder) {
  const Node manifest = folder.read_manifest();
  try {
    return folder.read_encoder(manifest).encoding();
  } catch (const UserError& error) {
    if (!manifest["encoder"]) {
      throw;
    }
    note(concat(error.what(), "; learning it again from the data"));
    return nullptr;
  }
}

/// The leader encodes the rows, so there is one vocabulary. The others open its cache.
Dataset open_dataset(const Node& config, const RunFolder& folder,
                     const std::optional<RunClaim>& claim, const std::optional<FormerRun>& former,
                     const Ranks& ranks) {
  const Task task = task_of(config);
  if (!claim) {
    const auto fingerprint = leaders_json(ranks, {}).json().get<Fingerprint>();
    return {config, task, CacheOptions{folder.cache(), fingerprint, CacheRole::kReader}};
  }
  const CacheRole role = ranks.size() > 1 ? CacheRole::kWriter : CacheRole::kAlone;
  Dataset dataset(config, task,
                  CacheOptions{folder.cache(), claim->fingerprint(), role,
                               claim->continues() ? learned_before(folder) : nullptr,
                               former ? former->encoder().encoding() : nullptr});
  const Node expected = claim->continues() ? folder.read_manifest()["encoder"] : Node();
  if (expected && expected.text() != dataset.encoder().identity()) {
    throw UserError("cannot resume: ", folder.encoder().string(),
                    " is lost, and the data now gives ", "another; start again with --overwrite");
  }
  leaders_json(ranks, claim->fingerprint());
  return dataset;
}

/// Figures are worth nothing without the model that they are of.
std::string finished_metrics(const RunFolder& folder) {
  const Node manifest = folder.read_manifest();
  folder.read_encoder(manifest);
  try {
    verify_weights(folder.as_in(manifest));
  } catch (const DamagedFile& error) {
    throw DamagedFile(concat(error.what(), "; restore it, or start again with --overwrite"));
  }
  return read_file(folder.metrics());
}

/// Evaluates the saved model as `eval` would, and writes the report and the metrics.
std::string finish_run(const Node& config, const RunFolder& folder, const Splits& splits,
                       const std::vector<Node>& history, Predictor&& predictor, const Ranks& ranks,
                       const Node& earlier) {
  Results results;
  Json metrics = Json::object();
  if (earlier["valid"]) {
    metrics["valid"] = earlier["valid"].json();
  }
  for (const auto& [name, split] : {std::pair{"valid", Split::kValid}, {"test", Split::kTest}}) {
    if (splits.rows(split) > 0) {
      const Evaluation evaluation = predictor.evaluate(splits.stream(split));
      say(concat(name, " at epoch ", predictor.epoch(), ": ", evaluation.summary(), "\n"));
      metrics[name] = evaluation.json();
      results.emplace_back(name, evaluation);
    }
  }
  std::string text = metrics.dump(2) + "\n";
  if (!ranks.is_leader()) {
    return text;
  }
  const std::string title = std::filesystem::weakly_canonical(folder.path).filename().string();
  folder.write(folder.report(), report_page(title, config, history, predictor.epoch(), results));
  folder.write(folder.metrics(), text);
  say("saved in " + folder.path.string() + "\n");
  return text;
}

}  // namespace

std::string train(const Node& config, RunFolder folder, Start start, const Ranks& ranks,
                  const Node& earlier) {
  const Settings settings(config);
  const at::Device device = configured_device(config, ranks.local_rank());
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

  folder.remember_access();
  std::optional<RunClaim> claim;
  std::optional<FormerRun> former;
  const Node from = config["train"]["from"];
  // With a checkpoint of its own, a run needs the former one no longer.
  const bool goes_on =
      from && start == Start::kResume &&
      std::ranges::any_of(folder.checkpoints(), [](auto& file) { return exists(file); });
  if (from && !goes_on) {
    former.emplace(config, folder, ranks);
  }
  if (ranks.is_leader()) {
    Fingerprint fingerprint = data_fingerprint(config, task_of(config));
    if (from) {
      fingerprint[from.path()] =
          former ? former->digest()
                 : folder.read_manifest()["fingerprint"][from.path()].text_or("none");
    }
    claim.emplace(folder, start, config, std::move(fingerprint));
  }
  std::string finished =
      ranks.from_leader(claim && claim->is_finished() ? finished_metrics(folder) : "");
  if (!finished.empty()) {
    note(folder.path.string() + " is already finished; raise train.epochs to train further");
    return finished;
  }
  const Dataset dataset = open_dataset(config, folder, claim, former, ranks);
  check_model(config, dataset, ranks);
  folder.id = ranks.from_leader(claim ? claim->id(dataset.encoder()) : "");
  const Splits splits(dataset, device, ranks);

  std::vector<Node> history;
  {
    Loop loop(config, dataset.encoder(), splits, folder, device, ranks, start == Start::kResume,
              former);
    say(concat(describe_rows(dataset), ", on ", device,
               ranks.size() > 1 ? concat(" and ", ranks.size(), " ranks") : "", "\n"));
    if (claim) {
      claim->begin(dataset.encoder());
    }
    ranks.from_leader("");  // The others wait until the folder is ready.
    history = loop.run();
  }
  if (claim) {
    claim->finish();
  }
  return finish_run(config, folder, splits, history,
                    Predictor(config, dataset.encoder(), folder, device, ranks), ranks, earlier);
}

std::string verdict_on(const std::string& metrics, const Node& config) {
  const Node splits(Json::parse(metrics));
  for (const Node& split : splits.members()) {
    for (const Node& ours : split.members()) {
      const Node baseline = split[kBaselinePrefix + ours.key()];
      if (ours.key().starts_with(config["train"]["monitor"].text_or("ndcg@")) && ours && baseline &&
          ours.number() <= baseline.number()) {
        return concat("the model ", ours.number() < baseline.number() ? "loses to" : "only equals",
                      " popularity: its ", split.key(), " ", ours.key(), " is ",
                      format_fixed(ours.number(), 4), ", and the most popular items have ",
                      format_fixed(baseline.number(), 4));
      }
    }
  }
  return "";
}

}  // namespace sparseloom::training
