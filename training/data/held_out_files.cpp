#include "training/data/held_out_files.h"

#include <map>

#include "training/data/labels.h"
#include "training/io/tables/paths.h"

namespace sparseloom::training {
namespace {

namespace fs = std::filesystem;

/// A smaller part may have no rows, and so be the same as another.
constexpr uintmax_t kLeastTellingBytes = 1024;
constexpr const char* kAdvice = "; move it, or name the training files with a list or a glob";

/// A folder with train.csv and test.csv, or with folders of those names, is not all for training.
void refuse_named_splits(const std::string& path) {
  std::array<fs::path, 4> named;
  for (const fs::path& file : input_files(path)) {
    for (const std::string name : {file.parent_path().filename(), file.filename()}) {
      if (const std::optional<Split> split = parse_split(name.substr(0, name.find('.')))) {
        named[static_cast<size_t>(*split)] = name == file.filename() ? file : file.parent_path();
      }
    }
  }
  for (const fs::path& held_out : {named[1], named[2]}) {
    if (!held_out.empty() && !named[0].empty() &&
        held_out.parent_path() == named[0].parent_path()) {
      throw UserError("data.train: would train on ", held_out.string(), " too", kAdvice);
    }
  }
}

}  // namespace

void check_held_out_files(const DataSpec& spec) {
  std::multimap<uintmax_t, fs::path> by_size;
  for (const fs::path& file : input_files(spec.splits[0].files)) {
    by_size.emplace(fs::file_size(file), file);
  }
  for (const size_t split : {1, 2}) {
    for (const fs::path& file : input_files(spec.splits[split].files)) {
      const uintmax_t size = fs::file_size(file);
      for (auto [other, end] = by_size.equal_range(size); size > 0 && other != end; ++other) {
        const bool is_same = fs::equivalent(file, other->second);
        // A copy of the only training file is no accident.
        if (is_same || (by_size.size() > 1 && size >= kLeastTellingBytes &&
                        have_same_bytes(file, other->second))) {
          throw UserError("data.", kSplitNames[split], ": ", file.string(),
                          " is among the files of data.train too",
                          is_same ? "" : ", as " + other->second.string(), kAdvice);
        }
      }
    }
  }
  for (const std::string& path : spec.splits[0].files) {
    if (spec.split_column.empty()) {
      refuse_named_splits(path);
    }
  }
}

}  // namespace sparseloom::training
