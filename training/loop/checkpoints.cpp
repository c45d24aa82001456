#include "training/loop/checkpoints.h"

#include <sparseloom/core/check.h>

#include <charconv>

#include "training/model/optimizer.h"
#include "training/run/safetensors.h"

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

/// Text that reads back as the same bits.
std::string exact_text(auto number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

template <typename T>
T read_field(const TensorFile& file, const std::string& key) {
  const std::string& text = file.metadata(key);
  T number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() ||
      (std::is_integral_v<T> && (number < 0 || number > T(int64_t{1} << 60)))) {
    throw DamagedFile(file.path(), concat("its ", key, " is ", quote(text)));
  }
  return number;
}

NamedTensors finite_state(const Model& model, bool with_slots) {
  sparseloom::check();
  NamedTensors state = model.state(with_slots);
  for (const auto& [name, tensor] : state) {
    if (tensor.is_floating_point() && tensor.numel() > 0) {
      const auto [low, high] = tensor.aminmax();
      if (!std::isfinite(low.item<double>()) || !std::isfinite(high.item<double>())) {
        throw std::runtime_error(name +
                                 " has become NaN or infinite, so it was not saved; lower "
                                 "the learning rate or set train.clip_norm");
      }
    }
  }
  return state;
}

void load_from(const TensorFile& file, Model& model, bool with_slots) {
  try {
    model.load_state([&](NamedTensors& state) {
      NamedTensors stored = state;
      std::erase_if(stored, [&](const auto& named) { return !with_slots && is_slot(named.first); });
      file.read_into(stored);
      stored.merge(state);
      state = std::move(stored);
    });
  } catch (const c10::Error& error) {
    throw DamagedFile(file.path(), error.what_without_backtrace());
  }
}

}  // namespace

void save_checkpoint(const RunFolder& folder, const Model& model, const Position& position) {
  Metadata metadata;
  for_each_field(position, [&](const char* key, auto value) { metadata[key] = exact_text(value); });
  const auto [latest, previous] = folder.checkpoints();
  Draft draft(latest);
  write_tensors(draft, finite_state(model, /*with_slots=*/true), metadata);
  if (std::filesystem::exists(latest)) {
    std::filesystem::rename(latest, previous);
  }
  draft.commit();
}

Position load_checkpoint(const RunFolder& folder, Model& model) {
  const auto [latest, previous] = folder.checkpoints();
  std::string damage;
  for (const std::filesystem::path& path : {latest, previous}) {
    if (!std::filesystem::exists(path)) {
      continue;
    }
    try {
      const TensorFile file(path);
      Position position;
      for_each_field(position, [&]<typename T>(const char* key, T& value) {
        value = read_field<T>(file, key);
      });
      load_from(file, model, /*with_slots=*/true);
      if (!damage.empty()) {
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

void save_weights(const RunFolder& folder, const Model& model, int64_t epoch) {
  Draft draft(folder.model());
  write_tensors(draft, finite_state(model, /*with_slots=*/false), {{"epoch", exact_text(epoch)}});
  draft.commit();
}

int64_t load_weights(const RunFolder& folder, Model& model) {
  const TensorFile file(folder.model());
  load_from(file, model, /*with_slots=*/false);
  return read_field<int64_t>(file, "epoch");
}

}  // namespace sparseloom::training
