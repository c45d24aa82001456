#include "training/train/refit.h"

#include <nlohmann/json.hpp>

#include "training/config/console.h"
#include "training/model/objectives/objective.h"
#include "training/serve/stored_state.h"
#include "training/train/check.h"

namespace sparseloom::training {
namespace {

namespace fs = std::filesystem;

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

/// Says that the run around this folder is the refit's own, and not one that it is to replace.
fs::path marker_in(const RunFolder& first) { return first.path / "refitting"; }

void remove_run(const RunFolder& folder) {
  for (const fs::path& file : folder.files()) {
    fs::remove(file);
  }
}

void remove_first_part(const RunFolder& first) {
  fs::remove(marker_in(first));
  remove_run(first);
  for (std::error_code not_empty;
       const fs::path& path :
       {first.cache() / "rows.cache", first.cache(), first.shards(), first.path}) {
    fs::remove(path, not_empty);
  }
}

/// Collective. The others wait for the leader.
void on_leader(const Ranks& ranks, c10::function_ref<void()> action) {
  if (ranks.is_leader()) {
    action();
  }
  ranks.from_leader("");
}

std::string refit(Json config, bool lacks_rows, const RunFolder& folder, const RunFolder& first,
                  Start start, const Ranks& ranks) {
  if (const Node from = Node(config)["train"]["from"];
      from && is_among(from.text(), std::array{folder.path})) {
    from.fail("is the folder to train into; pass another --out");
  }
  Json trial = config;
  trial["train"].erase("refit");
  if (lacks_rows) {
    note(
        "there are no validation rows, so a tenth are held out to choose the epochs, and then all "
        "are trained on");
    trial["data"]["valid"] = kSpareValidation;
  }
  const bool is_in_second_part =
      !ranks.from_leader(start == Start::kResume && fs::exists(marker_in(first)) ? "yes" : "")
           .empty();
  on_leader(ranks, [&] {
    if (start == Start::kNew || (start == Start::kResume && !fs::exists(first.manifest()))) {
      const RunClaim refuses_a_used_folder(folder, Start::kNew, Node(config), {});
    }
    if (!is_in_second_part) {
      fs::remove(marker_in(first));
    }
  });
  const Node metrics(Json::parse(is_in_second_part
                                     ? read_file(first.metrics())
                                     : train(Node(std::move(trial)), first, start, ranks)));
  const auto epochs = read_field<int64_t>(TensorFile(first.model(), /*is_trusted=*/true), "epoch");
  say(concat("refitting on the training and validation rows for ", epochs,
             epochs == 1 ? " epoch\n" : " epochs\n"));
  config["train"]["refit"] = epochs;
  RunFolder second = folder;
  second.remember_access();
  on_leader(ranks, [&] {
    if (!is_in_second_part) {
      const RunClaim claim(folder, Start::kOverwrite, Node(config), {});
      remove_run(folder);
      first.write(marker_in(first), "");
    }
  });
  std::string result = train(Node(std::move(config)), second, Start::kResume, ranks, metrics);
  on_leader(ranks, [&] { remove_first_part(first); });
  return result;
}

}  // namespace

std::string train_and_refit(const Node& given, const RunFolder& folder, Start start,
                            const Ranks& ranks) {
  check_keys(given);
  const RunFolder first{folder.path / "before-refit"};
  const bool is_under_way = fs::exists(first.manifest());
  if (is_under_way && start == Start::kNew) {
    throw UserError(folder.path.string(),
                    " already holds an unfinished run; pass --resume to go on "
                    "with it, --overwrite to replace it, or another --out");
  }
  const RunFolder& latest = is_under_way ? first : folder;
  const bool resumes = start == Start::kResume && fs::exists(latest.manifest());
  const Node begun = resumes ? latest.read_manifest()["config"]["train"] : Node();
  const Node asked = given["train"]["refit"];
  Json config = given.json();
  if (begun["from"] && !given["train"]["from"]) {
    config["train"]["from"] = begun["from"].json();
  }
  if (begun["refit"].is_number() && !asked.is_number()) {
    config["train"]["refit"] = begun["refit"].json();
    const Node metrics(fs::exists(folder.metrics()) ? Json::parse(read_file(folder.metrics()))
                                                    : Json::object());
    return train(Node(std::move(config)), folder, start, ranks, metrics);
  }

  const bool refits = (resumes && is_under_way) || (!asked.is_number() && asked.boolean_or(false));
  const bool would_overfit =
      given["train"]["patience"] && !given["data"]["log"] && !resumes && !asked;
  const bool lacks_rows = (refits || would_overfit) && !has_validation_rows(given, ranks);
  if (refits || lacks_rows) {
    return refit(std::move(config), lacks_rows, folder, first, start, ranks);
  }
  if (ranks.is_leader() && is_under_way) {
    remove_first_part(first);
  }
  return train(Node(std::move(config)), folder, start, ranks);
}

}  // namespace sparseloom::training
