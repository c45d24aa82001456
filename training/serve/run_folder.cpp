#include "training/serve/run_folder.h"

#include <nlohmann/json.hpp>
#include <regex>

#include "training/config/load.h"

namespace sparseloom::training {

namespace fs = std::filesystem;

std::vector<fs::path> RunFolder::shard_files() const {
  std::vector<fs::path> found;
  static const std::regex kName(
      R"((\.draft-\d+-step-\d+-rank-\d+|step-\d+-rank-\d+-[0-9a-f]{8})\.safetensors)");
  std::error_code absent;
  for (const fs::path& file : fs::directory_iterator(shards(), absent)) {
    if (std::regex_match(file.filename().string(), kName)) {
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

void RunFolder::remember_access() {
  for (const fs::path& file : files()) {
    if (const std::optional<Access> access = Access::of(file)) {
      former_access.emplace(file.filename(), *access);
    }
  }
}

Draft RunFolder::draft(const fs::path& file) const {
  const auto former =
      former_access.find((file.parent_path() == shards() ? model() : file).filename());
  const bool has_former = former != former_access.end() && !fs::exists(file);
  return Draft(file, has_former ? std::optional(former->second) : std::nullopt);
}

void RunFolder::write(const fs::path& file, std::string_view bytes) const {
  Draft whole = draft(file);
  whole.create().write(bytes);
  whole.commit();
}

Node RunFolder::read_manifest() const {
  if (!fs::is_regular_file(manifest())) {
    throw UserError(path.string(), " is not a run folder: it has no run.json");
  }
  Node stored = parse_json(read_file(manifest()), manifest().string());
  if (!stored.is_object() || !stored["config"] || !stored["fingerprint"]) {
    throw UserError(manifest().string(), " is not that of a run");
  }
  if (const Node version = stored["version"];
      !version.is_number() || version.number() > kRunVersion) {
    throw UserError(manifest().string(), " has version ", version.dump(),
                    ", but this sparseloom reads versions up to ", kRunVersion);
  }
  return stored;
}

Encoder RunFolder::read_encoder(const Node& manifest) const {
  Encoder stored = Encoder::load(encoder());
  if (manifest["encoder"] ? manifest["encoder"].text() != stored.identity()
                          : !stored.schema().is_format_1) {
    throw UserError(encoder().string(), " is from another run than the run.json beside it");
  }
  return stored;
}

void RunFolder::check_own(const TensorFile& file) const {
  const bool must_be_final = file.path() == model() && !model_checksum.empty();
  if ((file.has_metadata(kRunKey) ? file.metadata(kRunKey) : "") != id ||
      (must_be_final && file.metadata("crc32c") != model_checksum)) {
    throw UserError(file.path().string(), " is from another run than the run.json beside it");
  }
}

RunFolder RunFolder::as_in(const Node& manifest) const {
  return {path, manifest["id"].text_or(""), manifest["model"].text_or("")};
}

}  // namespace sparseloom::training
