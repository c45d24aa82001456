#include "training/init/contest/contest.h"

#include <nlohmann/json.hpp>

#include "training/config/console.h"
#include "training/init/contest/variations.h"
#include "training/io/values/format.h"
#include "training/model/objectives/objective.h"
#include "training/train/train.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kFewestRows = 2000;
constexpr double kSampledRows = 100'000;
constexpr double kSampledCells = 3'000'000;
constexpr int64_t kMostEpochs = 30;
/// A smaller share of the score is not worth a more complicated model.
constexpr double kLeastGain = 0.001;

class ScratchFolder {
 public:
  ScratchFolder() {
    std::string pattern = std::filesystem::temp_directory_path() / "sparseloom-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) {
      throw std::system_error(errno, std::generic_category(), "cannot make " + pattern);
    }
    path_ = pattern;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

class Contest {
 public:
  explicit Contest(const InitialConfig& initial)
      : initial_(initial),
        metric_(initial.config["train"]["monitor"].text_or(
            task_of(initial.config) == Task::kRegression ? "rmse" : "log_loss")),
        rows_(std::clamp(kSampledCells / initial.config["features"].members().size(),
                         1.0 * kFewestRows, kSampledRows)) {}

  const Variation& leader() const { return leader_; }

  void enter(const Variation& variation) {
    if (!variation.applies_to(initial_)) {
      return;
    }
    const std::optional<double> score = validate(variation);
    say(concat("  ", metric_, " ", score ? format_fixed(*score, 4) : "none", "  ",
               variation.description(), "\n"));
    if (score && (!best_ || (lower_is_better(metric_) ? *best_ - *score : *score - *best_) >
                                kLeastGain * *best_)) {
      best_ = score;
      leader_ = variation;
      first_ = first_.value_or(*score);
    }
  }

  void announce() const {
    if (best_ && first_) {
      say(concat("chose ", leader_.description(), ": its ", metric_, " is ",
                 format_fixed(std::abs(*first_ - *best_), 4), " better than the first one's\n"));
    }
  }

 private:
  std::optional<double> validate(const Variation& variation) const {
    InitialConfig sampled = initial_;
    sampled.config = on_a_sample(initial_.config.json());
    Console& caller = Console::current();
    Console silence(nullptr, [&] { return caller.wants_stop(); });
    const Console::Scope scope(silence);
    try {
      const std::string metrics =
          train(Node(variation.applied_to(sampled)), {scratch_.path()}, Start::kOverwrite, Ranks());
      const Node score = Node(Json::parse(metrics))["valid"][metric_];
      return score ? std::optional(score.number()) : std::nullopt;
    } catch (const Interrupted&) {  // Its message is about a checkpoint.
      throw Interrupted("interrupted");
    } catch (const UserError&) {  // A sample may lack a class, or a variation the memory.
      return std::nullopt;
    }
  }

  /// On one thread of the CPU, so that the winner does not depend on the machine's cores.
  Node on_a_sample(Json config) const {
    Json& data = config["data"];
    Json& train = config["train"];
    if (data.contains("test") && !data["test"].is_number()) {
      data.erase("test");
    }
    data.erase("cache");
    data["max_rows"] = data.value("max_rows", initial_.rows);
    if (const double share = rows_ / static_cast<double>(initial_.rows); share < 1) {
      data["sample"] = share;
      train["batch_size"] = std::min(train["batch_size"].get<uint64_t>(),
                                     std::bit_floor(static_cast<uint64_t>(rows_) / 64));
    }
    train.erase("from");
    train.erase("refit");
    train.update({{"epochs", std::min(train.value("epochs", kMostEpochs), kMostEpochs)},
                  {"device", "cpu"},
                  {"threads", 1}});
    return Node(std::move(config));
  }

  const InitialConfig& initial_;
  std::string metric_;
  double rows_;
  ScratchFolder scratch_;
  Variation leader_;
  std::optional<double> first_;
  std::optional<double> best_;
};

}  // namespace

Node hold_contest(const InitialConfig& initial) {
  const Node data = initial.config["data"];
  const bool has_validation =
      data["valid"] ? data["valid"].dump() != "0" : static_cast<bool>(data["split"]);
  if (initial.rows < kFewestRows || !has_validation) {
    return initial.config;
  }
  say("trying a few models on the validation rows; --quick skips this\n");
  Contest contest(initial);
  contest.enter({});
  contest.enter({.has_ids = true});
  const bool has_ids = contest.leader().has_ids;
  contest.enter({.has_ids = has_ids, .has_network = false, .has_wide_part = true});
  contest.enter({.has_ids = has_ids, .has_wide_part = true});
  contest.enter({.has_ids = has_ids, .has_wide_part = true, .has_pairs = true});
  for (Variation variation = contest.leader(); const int regularisation : {1, -1}) {
    variation.regularisation = regularisation;
    contest.enter(variation);
  }
  contest.announce();
  return Node(contest.leader().applied_to(initial));
}

}  // namespace sparseloom::training
