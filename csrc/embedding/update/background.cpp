#include "csrc/embedding/update/background.h"

#include <unistd.h>

#include "csrc/core/launch.h"
#include "csrc/embedding/update/presum.h"

namespace sparseloom {

BackgroundWork::BackgroundWork(std::span<const Table> tables, std::span<Lookup> lookups)
    : process_(getpid()) {
  for (Lookup& lookup : lookups) {
    const Table& table = tables[lookup.table];
    if (lookup.pending_hash) {
      hashes_.push_back(*std::exchange(lookup.pending_hash, std::nullopt));
    }
    if (table.device().is_cpu() && !table.config().dynamic && !table.config().frozen) {
      work_[lookup.table].table_rows = table.config().vocabulary_size;  // Not a shard's.
      work_[lookup.table].entries.push_back(lookup.entries);
    }
  }
  for (const Lookup& lookup : lookups) {
    if (Presums::suits(tables[lookup.table], lookup.entries)) {
      work_.erase(lookup.table);  // Its update will not see these entries.
    }
  }
  if (work_.empty() && hashes_.empty()) {
    return;
  }
  done_ = std::make_unique<std::future<void>>(std::async(std::launch::async, [this] {
    hash();
    is_hashed_ = true;
    is_hashed_.notify_all();
    group();
  }));
}

void BackgroundWork::hash() const {
  for (const Resolution& each : hashes_) {
    each.run("Embedding");
  }
}

void BackgroundWork::group() {
  for (auto& [table, work] : work_) {
    std::vector<GradientSource> sources;
    sources.reserve(work.entries.size());
    for (const Entries& entries : work.entries) {
      sources.push_back({entries.view()});
    }
    if (TableGradient{sources}.entries() < INT32_MAX) {
      Groups groups;  // Kept only when whole; if memory runs out, the update tries again.
      launch_on_cpu(GroupArgs{sources, &groups, work.table_rows});
      work.groups = std::move(groups);
    }
  }
}

void BackgroundWork::wait_for_rows() const {
  if (getpid() != process_) {
    hash();
  } else if (!hashes_.empty()) {
    is_hashed_.wait(false);
  }
}

BackgroundWork::~BackgroundWork() {
  if (getpid() != process_) {
    // The thread may have been halfway through anything, so what it could reach is left alone.
    std::ignore = done_.release();
    std::ignore = new (std::nothrow) auto(std::move(work_));
  }
}

const Groups* BackgroundWork::groups_of(size_t table, size_t sources) {
  const auto found = work_.find(table);
  if (found == work_.end() || found->second.entries.size() != sources || getpid() != process_) {
    return nullptr;
  }
  done_->wait();
  return found->second.groups.rows ? &found->second.groups : nullptr;
}

}  // namespace sparseloom
