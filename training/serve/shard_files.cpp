#include "training/serve/shard_files.h"

#include <sys/mman.h>
#include <unistd.h>

#include <iterator>
#include <set>
#include <thread>

namespace sparseloom::training {
namespace {

namespace fs = std::filesystem;

std::string shard_ending(const std::string& checksum) {
  return concat("-", checksum, ".safetensors");
}

std::vector<std::string> listed_shards(const TensorFile& main) {
  std::istringstream names(main.has_metadata(kShardsKey) ? main.metadata(kShardsKey) : "");
  return {std::istream_iterator<std::string>(names), {}};
}

void verify_shard(const RunFolder& folder, const TensorFile& main, const std::string& name) {
  if (fs::path(name).has_parent_path() || !fs::is_regular_file(folder.shards() / name)) {
    throw DamagedFile(main.path(), concat("its shard ", quote(name), " is missing"));
  }
  const TensorFile shard(folder.shards() / name);
  if (!name.ends_with(shard_ending(shard.metadata("crc32c")))) {
    throw DamagedFile(shard.path(), "it is not the file that was saved under this name");
  }
}

/// Of mapped files, from which a page comes back if it is read again.
void release_pages(std::span<const NamedTensors> parts) {
  const auto page = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  for (const NamedTensors& part : parts) {
    for (const auto& [name, tensor] : part) {
      void* start = tensor.data_ptr();
      if (size_t bytes = tensor.nbytes(); std::align(page, page, start, bytes) != nullptr) {
        ::madvise(start, bytes / page * page, MADV_DONTNEED);
      }
    }
  }
}

}  // namespace

std::string write_shards(const RunFolder& folder, const Ranks& ranks, int64_t step,
                         const NamedTensors& tensors) {
  const std::string advice = concat("; every rank must see the same folder ", folder.path.string());
  if (!fs::exists(folder.path)) {
    throw UserError("--out: the run is not there", advice);
  }
  fs::create_directory(folder.shards());
  const std::string stem = concat("step-", step, "-rank-", ranks.rank());
  Draft draft = folder.draft(folder.shards() / (stem + ".safetensors"));
  const std::string own = stem + shard_ending(write_tensors(draft, tensors, {}));
  draft.commit_as(own);

  std::string list;
  for (const std::string& name : ranks.gather(own)) {
    if (ranks.is_leader() && !fs::exists(folder.shards() / name)) {
      throw UserError("--out: another rank's ", name, " is not there", advice);
    }
    list += (list.empty() ? "" : " ") + name;
  }
  return list;
}

void read_parts(const RunFolder& folder, const Ranks& ranks, const TensorFile& main,
                c10::function_ref<void(std::span<const NamedTensors>)> copy_from) {
  const std::vector<std::string> names = listed_shards(main);
  agree_on_damage(ranks, [&] {
    for (size_t i = ranks.rank(); i < names.size(); i += ranks.size()) {
      verify_shard(folder, main, names[i]);
    }
  });
  std::vector<NamedTensors> parts = {main.mapped()};
  for (const std::string& name : names) {
    parts.push_back(TensorFile(folder.shards() / name, /*is_trusted=*/true).mapped());
  }
  // What has been copied would stay resident, and double the rank's size until the end.
  // Each millisecond between releases lets about ten megabytes gather.
  const std::jthread releaser([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      release_pages(parts);
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  });
  copy_from(parts);
}

void remove_unlisted_shards(const RunFolder& folder) {
  const std::vector<fs::path> files = folder.shard_files();
  if (files.empty()) {
    return;
  }
  std::set<std::string> listed;
  for (const fs::path& main : {folder.model(), folder.checkpoints()[0], folder.checkpoints()[1]}) {
    try {
      if (fs::exists(main)) {
        std::ranges::move(listed_shards(TensorFile(main, /*is_trusted=*/true)),
                          std::inserter(listed, listed.end()));
      }
    } catch (const DamagedFile&) {
      continue;  // Its shards are of no use without it.
    }
  }
  for (const fs::path& file : files) {
    if (!listed.contains(file.filename().string())) {
      fs::remove(file);
    }
  }
}

void agree_on_damage(const Ranks& ranks, c10::function_ref<void()> action) {
  std::string own;
  try {
    action();
  } catch (const DamagedFile& error) {
    own = error.what();
  }
  for (const std::string& damage : ranks.gather(own)) {
    if (!damage.empty()) {
      throw DamagedFile(damage);
    }
  }
}

}  // namespace sparseloom::training
