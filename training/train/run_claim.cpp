#include "training/train/run_claim.h"

#include <nlohmann/json.hpp>
#include <set>

#include "training/data/spec.h"
#include "training/io/storage/hash.h"
#include "training/model/tables.h"
#include "training/train/settings.h"

namespace sparseloom::training {
namespace {

namespace fs = std::filesystem;

/// The config without what a resumed run may change. Data files may move, if their contents stay.
Node fixed_part(const Node& config, const Fingerprint& fingerprint, bool is_format_1) {
  Json fixed = config.json();
  fixed.erase("$schema");
  fixed.erase("version");
  if (!fixed["train"].is_object()) {
    fixed["train"] = Json::object();
  }
  for (const std::string& key : kResumableKeys) {
    fixed["train"].erase(key);
  }
  if (config["train"]["refit"].is_number()) {
    fixed["train"]["refit"] = true;
  }
  for (const Node& table : config["tables"].members()) {
    for (const std::string& key : table.is_object() ? kPlacementKeys : Node::Names()) {
      fixed["tables"][table.key()].erase(key);
    }
  }
  fixed["data"].erase("cache");
  if (is_format_1) {
    fixed["data"].erase("encoding");  // It may have been guessed, and must now be named.
    fixed["data"].erase("quoted");
  }
  for (const auto& [key, digest] : fingerprint) {
    std::string pointer = "/" + key;
    std::ranges::replace(pointer, '.', '/');
    fixed[Json::json_pointer(pointer)] = "";
  }
  return Node(std::move(fixed));
}

}  // namespace

RunClaim::RunClaim(RunFolder folder, Start start, Node config, Fingerprint fingerprint)
    : folder_(std::move(folder)), config_(std::move(config)), fingerprint_(std::move(fingerprint)) {
  const std::string name = folder_.path.string();
  if (name.empty() || (fs::exists(folder_.path) && !fs::is_directory(folder_.path))) {
    throw UserError("--out: ", quote(name), " is not a folder");
  }
  made_folder_ = fs::create_directories(folder_.path);
  if (!lock_.emplace(folder_.path / ".sparseloom-lock").is_held()) {
    throw std::runtime_error(name + " is in use by another process that is training in it");
  }
  for (const auto& [key, paths] : data_paths(config_)) {
    for (const fs::path& file : input_files(paths)) {
      if (is_among(file, folder_.files())) {
        throw UserError("--out: the run would replace ", file.string(), ", which is in ", key);
      }
    }
  }
  if (start == Start::kOverwrite) {
    return;
  }
  check_is_run();

  const auto exists = [](const fs::path& file) { return fs::exists(file); };
  const bool has_finished = exists(folder_.metrics());
  const bool has_checkpoint = std::ranges::any_of(folder_.checkpoints(), exists);
  if (!has_finished && !has_checkpoint && !exists(folder_.model())) {
    return;
  }
  // Training writes its log before its first model, and its last step ends with a checkpoint.
  if (!has_finished && !has_checkpoint &&
      (!exists(folder_.history()) || folder_.read_manifest()["model"])) {
    throw UserError(name, " holds a run's model with no checkpoint, as when it is copied for ",
                    "serving; pass --overwrite to replace it, or another --out");
  }
  if (start == Start::kNew) {
    throw UserError(name, " already holds ", has_finished ? "a finished" : "an unfinished",
                    " run; pass --resume to go on with it, --overwrite to replace it, or another "
                    "--out");
  }
  check_same_run();
  continues_ = has_finished || has_checkpoint;
  const Node before = folder_.read_manifest()["config"]["train"];
  is_finished_ = has_finished &&
                 std::ranges::all_of(Node::Names{"epochs", "max_steps", "patience", "refit"},
                                     [&](const std::string& key) {
                                       return before[key].dump() == config_["train"][key].dump();
                                     });
  if (!is_finished_ && !has_checkpoint && has_finished) {
    throw UserError(name, " holds a finished run without a checkpoint, so it cannot be extended");
  }
}

RunClaim::~RunClaim() {
  // A mistake in the config or the data leaves no empty run behind.
  lock_.reset();
  std::error_code ignored;
  if (made_folder_ && !fs::exists(folder_.manifest(), ignored)) {
    fs::remove_all(folder_.cache(), ignored);
    fs::remove(folder_.path, ignored);
  }
}

void RunClaim::check_is_run() const {
  if (std::ranges::none_of(folder_.files(),
                           [](const fs::path& file) { return fs::exists(file); })) {
    return;
  }
  try {
    folder_.read_manifest();
  } catch (const UserError& error) {
    throw UserError(error.what(),
                    "; it has files that a run would replace, so choose another --out, ",
                    "or pass --overwrite");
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
  const std::string difference =
      first_difference(fixed_part(stored["config"], fingerprint_, !stored["id"]),
                       fixed_part(config_, fingerprint_, !stored["id"]));
  if (!difference.empty()) {
    refuse("the config's " + difference);
  }
}

std::string RunClaim::id(const Encoder& encoder) const {
  if (continues_) {
    return folder_.read_manifest()["id"].text_or("");
  }
  // Not random, so that the same training writes the same bytes.
  Json model = fixed_part(config_, fingerprint_, /*is_format_1=*/false).json();
  model.erase("data");
  return concat(std::hex, hash_bytes(encoder.identity() + nlohmann::json(model).dump()));
}

void RunClaim::begin(const Encoder& encoder) {
  const bool is_format_1 = continues_ && !folder_.read_manifest()["id"];
  Json manifest = {{"version", 1}};
  if (!is_format_1) {
    manifest = {{"version", kRunVersion}, {"id", id(encoder)}, {"encoder", encoder.identity()}};
  }
  manifest.update({{"fingerprint", fingerprint_}, {"config", config_.json()}});
  manifest_ = Node(std::move(manifest));

  std::set<std::string> own_names = {kScratchName};
  for (const fs::path& file : folder_.files()) {
    own_names.insert(file.filename());
    if (!continues_ || file == folder_.metrics()) {
      fs::remove(file);
    }
  }
  for (const fs::path& file : fs::directory_iterator(folder_.path)) {
    if (own_names.contains(Draft::target_name(file))) {
      fs::remove(file);
    }
  }
  folder_.write(folder_.manifest(), manifest_.dump(2) + "\n");
  if (!is_format_1) {
    Draft draft = folder_.draft(folder_.encoder());
    encoder.save(draft.path());
    draft.commit();
  }
}

void RunClaim::finish() {
  if (manifest_["id"]) {
    Json manifest = manifest_.json();
    manifest["model"] = TensorFile(folder_.model(), /*is_trusted=*/true).metadata("crc32c");
    folder_.write(folder_.manifest(), manifest.dump(2) + "\n");
  }
}

}  // namespace sparseloom::training
