#include "training/data/files/partitions.h"

#include <arrow/util/uri.h>

#include <algorithm>

namespace sparseloom::training {
namespace {

constexpr std::string_view kNullPartition = "__HIVE_DEFAULT_PARTITION__";

class PartReader final : public FileReader {
 public:
  PartReader(std::unique_ptr<FileReader> file, const std::vector<Partition>& partitions)
      : file_(std::move(file)), names_(file_->names()), own_(static_cast<int>(names_.size())) {
    for (auto each = partitions.rbegin(); each != partitions.rend(); ++each) {
      if (std::ranges::count(names_, loose_name(each->column), loose_name) == 0) {
        names_.push_back(each->column);
        values_->push_back(each->value);
      }
    }
  }

  std::vector<std::string> names() const override { return names_; }

  std::optional<Block> next(const std::vector<int>& positions) override {
    std::vector<int> in_file = positions;
    std::ranges::replace_if(in_file, [&](int position) { return position >= own_; }, kAbsent);
    std::optional<Block> block = file_->next(in_file);
    if (block) {
      for (size_t i = 0; i < positions.size(); ++i) {
        if (positions[i] >= own_) {
          block->columns[i].cells.assign(block->size(), (*values_)[positions[i] - own_]);
        }
      }
      block->storage = std::make_shared<Storage>(block->storage, values_);
    }
    return block;
  }

 private:
  using Storage = std::pair<std::shared_ptr<const void>, std::shared_ptr<const void>>;

  std::unique_ptr<FileReader> file_;
  std::vector<std::string> names_;
  int own_;  // how many of them are the file's
  std::shared_ptr<std::vector<std::string>> values_ = std::make_shared<std::vector<std::string>>();
};

}  // namespace

std::vector<Partition> partitions_of(const std::filesystem::path& file) {
  std::vector<Partition> partitions;
  for (const auto& folder : std::filesystem::absolute(file).lexically_normal().parent_path()) {
    const std::string name = folder.string();
    if (const size_t equals = name.find('='); equals != std::string::npos && equals > 0) {
      const std::string value = name.substr(equals + 1);
      partitions.push_back({arrow::util::UriUnescape(name.substr(0, equals)),
                            value == kNullPartition ? "" : arrow::util::UriUnescape(value)});
    }
  }
  return partitions;
}

std::unique_ptr<FileReader> open_part(const std::filesystem::path& file, const FileOptions& options,
                                      std::vector<ColumnRequest> requests) {
  const std::vector<Partition> partitions = partitions_of(file);
  for (const Partition& partition : partitions) {
    // The header need not have these, and so is not told by them.
    std::erase_if(requests, [&](const ColumnRequest& request) {
      return loose_name(request.name) == loose_name(partition.column);
    });
  }
  std::unique_ptr<FileReader> reader = open_file(file, options, requests);
  return partitions.empty() ? std::move(reader)
                            : std::make_unique<PartReader>(std::move(reader), partitions);
}

}  // namespace sparseloom::training
