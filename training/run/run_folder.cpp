#include "training/run/run_folder.h"

#include <fcntl.h>
#include <fnmatch.h>

#include <nlohmann/json.hpp>

#include "training/config/load.h"
#include "training/data/dataset.h"
#include "training/loop/settings.h"
#include "training/model/tables.h"

namespace sparseloom::training {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kRunVersion = 1;

/// The config without what a resumed run may change. Data files may move, if their contents stay.
Node fixed_part(const Node& config, const Fingerprint& fingerprint) {
  Json fixed = config.json();
  fixed.erase("$schema");
  fixed.erase("version");
  if (!fixed["train"].is_object()) {
    fixed["train"] = Json::object();
  }
  for (const std::string& key : kResumableKeys) {
    fixed["train"].erase(key);
  }
  for (const Node& table : config["tables"].members()) {
    for (const std::string& key : table.is_object() ? kPlacementKeys : Node::Names()) {
      fixed["tables"][table.key()].erase(key);
    }
  }
  fixed["data"].erase("cache");
  for (const auto& [key, digest] : fingerprint) {
    std::string pointer = "/" + key;
    std::ranges::replace(pointer, '.', '/');
    fixed[Json::json_pointer(pointer)] = "";
  }
  return Node(std::move(fixed));
}

}  // namespace

std::vector<fs::path> RunFolder::shard_files() const {
  std::vector<fs::path> found;
  std::error_code absent;
  for (const fs::path& file : fs::directory_iterator(shards(), absent)) {
    if (::fnmatch("*step-*-rank-*.safetensors", file.filename().c_str(), 0) == 0) {
      found.push_back(file);
    }
  }
  return found;
}

std::vector<fs::path> RunFolder::files() const {
  std::vector<fs::path> all = {metrics(), checkpoints()[1], checkpoints()[0], model()};
  std::ranges::move(shard_files(), std::back_inserter(all));
  all.insert(all.end(), {report(), history(), events(), encoder(), manifest()});
  return all;
}

Node RunFolder::read_manifest() const {
  if (!fs::is_regular_file(manifest())) {
    throw UserError(path.string(), " is not a run folder: it has no run.json");
  }
  Node stored = parse_json(read_file(manifest()), manifest().string());
  if (stored["version"].dump() != std::to_string(kRunVersion)) {
    throw UserError(manifest().string(), " has version ", stored["version"].dump(),
                    ", but this sparseloom reads version ", kRunVersion);
  }
  return stored;
}

RunClaim::RunClaim(RunFolder folder, Start start, Node config, Fingerprint fingerprint)
    : folder_(std::move(folder)), config_(std::move(config)), fingerprint_(std::move(fingerprint)) {
  const std::string name = folder_.path.string();
  if (name.empty() || (fs::exists(folder_.path) && !fs::is_directory(folder_.path))) {
    throw UserError("--out: ", quote(name), " is not a folder");
  }
  made_folder_ = fs::create_directories(folder_.path);
  if (!lock_.emplace(folder_.path, O_RDONLY | O_DIRECTORY).try_lock()) {
    throw std::runtime_error(name + " is in use by another process that is training in it");
  }
  if (start == Start::kOverwrite) {
    return;
  }

  const auto exists = [](const fs::path& file) { return fs::exists(file); };
  if (!exists(folder_.manifest()) && std::ranges::any_of(folder_.files(), exists)) {
    throw UserError(name, " is not a run folder, but has files that a run would replace; choose ",
                    "another --out, or pass --overwrite");
  }
  const bool has_finished = exists(folder_.metrics());
  const bool has_checkpoint = std::ranges::any_of(folder_.checkpoints(), exists);
  if (!has_finished && !has_checkpoint) {
    return;
  }
  if (start == Start::kNew) {
    throw UserError(name, " already holds ", has_finished ? "a finished" : "an unfinished",
                    " run; pass --resume to go on with it, --overwrite to replace it, or another "
                    "--out");
  }
  check_same_run();
  continues_ = true;
  const Node before = folder_.read_manifest()["config"]["train"];
  is_finished_ = has_finished &&
                 std::ranges::all_of(Node::Names{"epochs", "max_steps", "patience"},
                                     [&](const std::string& key) {
                                       return before[key].dump() == config_["train"][key].dump();
                                     });
  if (!is_finished_ && !has_checkpoint) {
    throw UserError(name, " holds a finished run without a checkpoint, so it cannot be extended");
  }
}

RunClaim::~RunClaim() {
  // A mistake in the config or the data leaves no empty run behind.
  std::error_code ignored;
  if (made_folder_ && !fs::exists(folder_.manifest(), ignored)) {
    fs::remove_all(folder_.cache(), ignored);
    fs::remove(folder_.path, ignored);
  }
}

void RunClaim::check_same_run() const {
  const Node stored = folder_.read_manifest();
  const auto refuse = [&](const std::string& change) {
    throw UserError("cannot resume ", folder_.path.string(), ": ", change,
                    " has changed since it began; undo that, or start again with --overwrite");
  };
  for (const auto& [key, digest] : fingerprint_) {
    if (stored["fingerprint"][key].text_or("") != digest) {
      refuse("the data in " + key);
    }
  }
  const std::string difference = first_difference(fixed_part(stored["config"], fingerprint_),
                                                  fixed_part(config_, fingerprint_));
  if (!difference.empty()) {
    refuse("the config's " + difference);
  }
}

void RunClaim::begin() {
  for (const fs::path& file : continues_ ? std::vector{folder_.metrics()} : folder_.files()) {
    fs::remove(file);
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_.path)) {
    if (Draft::is_draft(entry.path())) {
      fs::remove(entry.path());
    }
  }
  const Json manifest = {
      {"version", kRunVersion}, {"fingerprint", fingerprint_}, {"config", config_.json()}};
  replace_file(folder_.manifest(), manifest.dump(2) + "\n");
}

}  // namespace sparseloom::training
