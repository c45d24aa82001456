#include "training/train/refit.h"

#include <nlohmann/json.hpp>

#include "training/config/console.h"
#include "training/model/objectives/objective.h"
#include "training/serve/stored_state.h"
#include "training/train/check.h"

namespace sparseloom::training {
namespace {

constexpr double kSpareValidation = 0.1;

bool has_validation_rows(const Node& config, const Ranks& ranks) {
  const Node data = config["data"];
  if (data["valid"] ? !data["valid"].is_number() || data["valid"].number() > 0
                    : static_cast<bool>(data["log"])) {
    return true;
  }
  const bool is_marked = data["split"] && ranks.is_leader() &&
                         Dataset(config, task_of(config)).rows(Split::kValid) > 0;
  return !ranks.from_leader(is_marked ? "yes" : "").empty();
}

/// The `train` of the run that is resumed, or else of its first part; absent if neither has begun.
Node begun_with(const RunFolder& folder, const RunFolder& first) {
  if (std::filesystem::exists(folder.manifest())) {
    return folder.read_manifest()["config"]["train"];
  }
  if (!std::filesystem::exists(first.manifest())) {
    return {};
  }
  Json settings = first.read_manifest()["config"].json().value("train", Json::object());
  settings["refit"] = true;
  return Node(std::move(settings));
}

}  // namespace

std::string train_and_refit(const Node& given, const RunFolder& folder, Start start,
                            const Ranks& ranks) {
  check_keys(given);
  const RunFolder first{folder.path / "before-refit"};
  const Node asked = given["train"]["refit"];
  const Node begun = start == Start::kResume ? begun_with(folder, first) : Node();
  Json config = given.json();
  if (begun["from"] && !given["train"]["from"]) {
    config["train"]["from"] = begun["from"].json();
  }
  const bool would_overfit =
      given["train"]["patience"] && !given["data"]["log"] && !begun && !asked;
  const bool was_refitted = begun["refit"].is_number() || begun["refit"].boolean_or(false);
  const bool refits = !asked.is_number() && asked.boolean_or(was_refitted);
  const bool lacks_rows = (refits || would_overfit) && !has_validation_rows(given, ranks);
  if (!refits && !lacks_rows) {
    return train(Node(std::move(config)), folder, start, ranks);
  }

  Json trial = config;
  trial["train"].erase("refit");
  if (lacks_rows) {
    note(
        "there are no validation rows, so a tenth are held out to choose the epochs, and then all "
        "are trained on");
    trial["data"]["valid"] = kSpareValidation;
  }
  if (ranks.is_leader() && start == Start::kNew) {
    const RunClaim refuses_a_used_folder(folder, start, given, {});
  }
  if (const Node from = given["train"]["from"];
      from && is_among(from.text(), std::array{folder.path})) {
    from.fail("is the folder to train into; pass another --out");
  }
  const Node metrics(Json::parse(train(Node(std::move(trial)), first, start, ranks)));
  const auto epochs = read_field<int64_t>(TensorFile(first.model(), /*is_trusted=*/true), "epoch");
  say(concat("refitting on the training and validation rows for ", epochs,
             epochs == 1 ? " epoch\n" : " epochs\n"));
  config["train"]["refit"] = epochs;
  return train(Node(std::move(config)), folder, start, ranks, metrics);
}

}  // namespace sparseloom::training
