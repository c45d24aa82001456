#include "training/train/checkpoints.h"

#include "csrc/core/check.h"

#include <charconv>

#include "training/serve/shard_files.h"
#include "training/model/optimizer.h"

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

NamedTensors finite(NamedTensors state) {
  sparseloom::check();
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

/// What to save, and where.
struct Saving {
  std::filesystem::path path;
  /// Where the file that is replaced goes, if it is kept.
  std::filesystem::path previous;
  bool with_slots;
  int64_t step;
  Metadata metadata;
};

void save(const RunFolder& folder, const Model& model, Saving saving) {
  const Ranks& ranks = model.ranks();
  NamedTensors state = finite(model.layer_state(saving.with_slots));
  NamedTensors tables = finite(model.table_state(saving.with_slots));
  if (ranks.size() > 1) {
    saving.metadata[kShardsKey] = write_shards(folder, ranks, saving.step, tables);
  } else {
    state.merge(tables);
  }
  if (ranks.is_leader()) {
    if (!folder.id.empty()) {
      saving.metadata[kRunKey] = folder.id;
    }
    Draft draft = folder.draft(saving.path);
    write_tensors(draft, state, saving.metadata);
    if (!saving.previous.empty() && std::filesystem::exists(saving.path)) {
      std::filesystem::rename(saving.path, saving.previous);
    }
    draft.commit();
    remove_unlisted_shards(folder);
  }
  ranks.barrier();
}

/// In place, so that one process needs no memory beside its model.
void read_whole(const TensorFile& file, Model& model, bool with_slots) {
  model.load_state([&](NamedTensors& state) {
    NamedTensors stored = state;
    std::erase_if(stored, [&](const auto& named) { return !with_slots && is_slot(named.first); });
    file.read_into(stored);
    stored.merge(state);
    state = std::move(stored);
  });
}

std::unique_ptr<TensorFile> load(const RunFolder& folder, const std::filesystem::path& path,
                                 Model& model, bool with_slots) {
  const Ranks& ranks = model.ranks();
  std::unique_ptr<TensorFile> file;
  agree_on_damage(ranks, [&] { file = std::make_unique<TensorFile>(path, !ranks.is_leader()); });
  folder.check_own(*file);
  const auto blaming_the_file = [&](c10::function_ref<void()> read) {
    agree_on_damage(ranks, [&] {
      try {
        read();
      } catch (const c10::Error& error) {
        throw DamagedFile(path, error.what_without_backtrace());
      }
    });
  };
  if (ranks.size() > 1 || file->has_metadata(kShardsKey)) {
    read_parts(folder, ranks, *file, [&](std::span<const NamedTensors> parts) {
      blaming_the_file([&] { model.load_parts(parts); });
    });
  } else {
    blaming_the_file([&] { read_whole(*file, model, with_slots); });
  }
  return file;
}

}  // namespace

void save_checkpoint(const RunFolder& folder, const Model& model, const Position& position) {
  Metadata metadata;
  for_each_field(position, [&](const char* key, auto value) { metadata[key] = exact_text(value); });
  const auto [latest, previous] = folder.checkpoints();
  save(folder, model, {latest, previous, /*with_slots=*/true, position.step, metadata});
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
      const std::unique_ptr<TensorFile> file = load(folder, path, model, /*with_slots=*/true);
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

void save_weights(const RunFolder& folder, const Model& model, int64_t epoch, int64_t step) {
  save(folder, model,
       {folder.model(), {}, /*with_slots=*/false, step, {{"epoch", exact_text(epoch)}}});
}

void verify_weights(const RunFolder& folder) {
  if (!std::filesystem::exists(folder.model())) {
    throw DamagedFile(folder.model(), "it is missing");
  }
  const TensorFile file(folder.model());
  folder.check_own(file);
  read_parts(folder, Ranks(), file, [](std::span<const NamedTensors>) {});
}

int64_t load_weights(const RunFolder& folder, Model& model) {
  return read_field<int64_t>(*load(folder, folder.model(), model, /*with_slots=*/false), "epoch");
}

}  // namespace sparseloom::training
