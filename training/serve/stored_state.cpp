#include "training/serve/stored_state.h"

#include <sparseloom/runtime.h>

#include "training/model/optimizer.h"
#include "training/serve/shard_files.h"

namespace sparseloom::training {
namespace {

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

}  // namespace

void save_state(const RunFolder& folder, const Model& model, Saving saving) {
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

std::unique_ptr<TensorFile> load_state(const RunFolder& folder, const std::filesystem::path& path,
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

void save_weights(const RunFolder& folder, const Model& model, int64_t epoch, int64_t step) {
  save_state(folder, model,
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
  return read_field<int64_t>(*load_state(folder, folder.model(), model, /*with_slots=*/false),
                             "epoch");
}

}  // namespace sparseloom::training
