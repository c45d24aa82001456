#include "training/io/tables/partitions.h"

#include <arrow/util/uri.h>

#include <algorithm>

#include "training/io/storage/hash.h"
#include "training/io/tables/paths.h"

namespace sparseloom::training {
namespace {

constexpr std::string_view kNullPartition = "__HIVE_DEFAULT_PARTITION__";

struct Partition {
  std::string column;
  std::string value;
};

bool has_name(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::count(names, loose_name(name), loose_name) > 0;
}

class PartReader final : public FileReader {
 public:
  PartReader(std::unique_ptr<FileReader> file, const std::vector<Partition>& partitions)
      : file_(std::move(file)), names_(file_->names()), own_(static_cast<int>(names_.size())) {
    for (auto each = partitions.rbegin(); each != partitions.rend(); ++each) {
      if (!has_name(names_, each->column)) {
        names_.push_back(each->column);
        values_->push_back(each->value);
      }
    }
  }

  std::vector<std::string> names() const override { return names_; }

  std::string last_lines() const override { return file_->last_lines(); }

  std::optional<Block> next(const std::vector<Wanted>& columns) override {
    std::vector<Wanted> in_file = columns;
    std::ranges::replace_if(in_file, [&](Wanted each) { return each.position >= own_; }, Wanted{});
    std::optional<Block> block = file_->next(in_file);
    if (block) {
      for (size_t i = 0; i < columns.size(); ++i) {
        if (const int partition = columns[i].position - own_; partition >= 0) {
          block->columns[i].cells.assign(block->size(), Cell((*values_)[partition]));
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

/// From the outermost folder to the innermost.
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

std::unique_ptr<FileReader> open_alone(const std::filesystem::path& file,
                                       const FileOptions& options,
                                       std::vector<ColumnRequest> requests) {
  for (const Partition& partition : partitions_of(file)) {
    // The header need not have these, and so is not told by them.
    std::erase_if(requests, [&](const ColumnRequest& request) {
      return loose_name(request.name) == loose_name(partition.column);
    });
  }
  return open_file(file, options, requests);
}

}  // namespace

std::unique_ptr<FileReader> open_part(const std::filesystem::path& file, const FileOptions& options,
                                      const std::vector<ColumnRequest>& requests) {
  const std::vector<Partition> partitions = partitions_of(file);
  std::unique_ptr<FileReader> reader = open_alone(file, options, requests);
  return partitions.empty() ? std::move(reader)
                            : std::make_unique<PartReader>(std::move(reader), partitions);
}

std::string digest_partitions(const std::vector<std::string>& paths, const FileOptions& options,
                              const std::vector<ColumnRequest>& requests) {
  std::vector<std::string> wanted(requests.size());
  std::ranges::transform(requests, wanted.begin(), &ColumnRequest::name);
  std::string values;
  for (const std::filesystem::path& file : input_files(paths)) {
    for (const auto& [column, value] : partitions_of(file)) {
      if (has_name(wanted, column) && !std::filesystem::is_empty(file) &&
          !has_name(open_alone(file, options, requests)->names(), column)) {
        values += concat(loose_name(column), "=", value, "/");
      }
    }
  }
  return values.empty() ? "" : concat("-", std::hex, hash_bytes(values));
}

}  // namespace sparseloom::training
