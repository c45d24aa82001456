// Sorting a log's rows by user, in bounded memory.
#pragma once

#include <functional>

#include "training/data/log/timelines.h"

namespace sparseloom::training {

/// Clicks in a temporary file.
class ClickFile {
 public:
  explicit ClickFile(std::filesystem::path folder)
      : folder_(std::move(folder)), file_(RecordFile::create(folder_)) {}

  void add(const std::vector<Click>& clicks) { places_.push_back(file_.append(clicks)); }

  /// In the order in which they were added.
  void for_each(const std::function<void(const Click&)>& visit) const;

  /// Visits each user from 0 on, with that user's clicks in the order in which they were added.
  /// `numbers` gives each user of the clicks the number by which it is visited.
  void for_each_user(std::span<const int32_t> numbers,
                     const std::function<void(int32_t, std::vector<Click>&)>& visit) const;

 private:
  std::filesystem::path folder_;
  RecordFile file_;
  std::vector<RecordFile::Place> places_;
};

}  // namespace sparseloom::training
