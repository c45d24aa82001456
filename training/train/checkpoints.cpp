#include "training/train/checkpoints.h"

namespace sparseloom::training {
namespace {

void for_each_field(auto& position, auto visit) {
  visit("step", position.step);
  visit("epoch", position.epoch);
  visit("batch", position.batch);
  visit("rows", position.rows);
  visit("loss_sum", position.loss_sum);
  visit("best_epoch", position.best_epoch);
  visit("best_cost", position.best_cost);
}

}  // namespace

void save_checkpoint(const RunFolder& folder, const Model& model, const Position& position) {
  Metadata metadata;
  for_each_field(position, [&](const char* key, auto value) { metadata[key] = exact_text(value); });
  const auto [latest, previous] = folder.checkpoints();
  save_state(folder, model, {latest, previous, /*with_slots=*/true, position.step, metadata});
}

Position load_checkpoint(const RunFolder& folder, Model& model) {
  const Ranks& ranks = model.ranks();
  const auto [latest, previous] = folder.checkpoints();
  std::string damage;
  for (const std::filesystem::path& path : {latest, previous}) {
    if (!ranks.any(ranks.is_leader() && std::filesystem::exists(path))) {
      continue;
    }
    try {
      const std::unique_ptr<TensorFile> file = load_state(folder, path, model, /*with_slots=*/true);
      Position position;
      for_each_field(position, [&]<typename T>(const char* key, T& value) {
        value = read_field<T>(*file, key);
      });
      if (!damage.empty() && ranks.is_leader()) {
        note(damage + "going back to the checkpoint before it");
        // Otherwise the next save would put it in the place of the good one.
        std::filesystem::remove(latest);
      }
      return position;
    } catch (const DamagedFile& error) {
      damage += concat(error.what(), "; ");
    }
  }
  if (!damage.empty()) {
    throw std::runtime_error(damage +
                             "no whole checkpoint is left, so start again with --overwrite");
  }
  return {};
}

}  // namespace sparseloom::training
