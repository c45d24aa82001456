#pragma once

#include <sys/types.h>

#include <atomic>
#include <future>

#include "csrc/embedding/lookup/batch.h"
#include "csrc/embedding/update/update_kernel.h"

namespace sparseloom {

/// Hashes a batch's ids and groups its entries for the update, on a thread of its own.
class BackgroundWork {
 public:
  /// Leaves out the tables whose rows are not yet known, or not on the CPU.
  BackgroundWork(std::span<const Table> tables, std::span<Lookup> lookups);
  ~BackgroundWork();

  /// Must precede the lookup.
  void wait_for_rows() const;
  /// Waits for the groups of a table that has `sources` features. Null if there are none such.
  const Groups* groups_of(size_t table, size_t sources);

 private:
  struct TableWork {
    int64_t table_rows = 0;
    std::vector<Entries> entries;
    Groups groups;
  };

  void hash() const;
  void group();

  std::vector<Resolution> hashes_;
  std::map<size_t, TableWork> work_;
  pid_t process_;  // A forked child has no such thread, and must not wait for it.
  std::atomic<bool> is_hashed_ = false;
  std::unique_ptr<std::future<void>> done_;
};

}  // namespace sparseloom
