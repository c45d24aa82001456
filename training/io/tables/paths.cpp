#include "training/io/tables/paths.h"

#include <glob.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <set>

#include "training/config/error.h"
#include "training/io/storage/hash.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> expand_glob(const fs::path& pattern) {
  // The folders that exist are meant literally, whatever characters their names have.
  std::string escaped;
  fs::path prefix;
  for (const fs::path& part : pattern) {
    std::error_code ignored;
    const bool literal = fs::exists(prefix /= part, ignored);
    escaped += escaped.empty() || escaped.ends_with('/') ? "" : "/";
    for (const char c : part.string()) {
      escaped += literal && std::strchr("*?[\\", c) != nullptr ? "\\" : "";
      escaped += c;
    }
  }
  glob_t found{};
  std::vector<fs::path> paths;
  if (glob(escaped.c_str(), GLOB_NOSORT, nullptr, &found) == 0) {
    paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  }
  globfree(&found);
  return paths;
}

/// As Spark and Hadoop have it, which leave _SUCCESS and .part-0.crc beside the parts.
bool is_hidden(const fs::path& path) {
  const std::string name = path.filename().string();
  const bool is_partition = name.find('=') != name.npos && fs::is_directory(path);
  return name.starts_with('.') || (name.starts_with('_') && !is_partition);
}

void note_hidden(const fs::path& path) {
  const std::string name = path.filename().string();
  if (name.starts_with('_') && path.has_extension()) {
    note(path.string() + " is skipped, as are all names that start with _");
  }
}

bool has_entry(const fs::path& folder, std::string_view ending) {
  std::error_code absent;
  return std::ranges::any_of(fs::directory_iterator(folder, absent), [&](const fs::path& entry) {
    return entry.native().ends_with(ending);
  });
}

/// Such a table keeps the files of its earlier versions, and only its log says which are current.
void refuse_versioned_table(const fs::path& folder) {
  std::error_code absent;
  const auto has = [&](const char* name) { return fs::is_directory(folder / name, absent); };
  const char* format = has("_delta_log")                                  ? "a Delta Lake table"
                       : has(".hoodie")                                   ? "a Hudi table"
                       : has_entry(folder / "metadata", ".metadata.json") ? "an Iceberg table"
                       : has("snapshot") && has("manifest")               ? "a Paimon table"
                       : has("_spark_metadata") ? "a Spark stream's output"
                                                : nullptr;
  if (format != nullptr) {
    throw UserError(folder.string(), ": is ", format, ", whose log of versions sparseloom does ",
                    "not read; export its current rows as plain Parquet or CSV");
  }
}

/// For a path into a table: one of its partitions, or a glob.
void refuse_versioned_parents(const fs::path& path) {
  fs::path folder = fs::weakly_canonical(fs::absolute(path));
  for (bool is_inside = !fs::is_directory(folder); folder.has_relative_path(); is_inside = false) {
    if (!is_inside && folder.filename() != "data" &&
        folder.filename().native().find('=') == std::string::npos) {
      return;
    }
    refuse_versioned_table(folder = folder.parent_path());
  }
}

/// Finds files, each of them once, however many links lead to it.
class Collector {
 public:
  std::vector<fs::path> files;

  void add(const fs::path& path) {
    if (!fs::is_regular_file(path) && !fs::is_directory(path)) {
      throw UserError(path.string(), ": is not a regular file; data is read more than once");
    }
    if (!seen_.insert(fs::canonical(path)).second) {
      return;
    }
    if (fs::is_regular_file(path)) {
      files.push_back(path);
      return;
    }
    refuse_versioned_table(path);
    std::vector<fs::path> entries(fs::directory_iterator(path), {});
    // Links go last, so that a file is known by its own name.
    std::ranges::sort(entries, {}, [](auto& entry) { return std::pair(is_symlink(entry), entry); });
    for (const fs::path& entry : entries) {
      is_hidden(entry) ? note_hidden(entry) : add(entry);
    }
  }

 private:
  std::set<fs::path> seen_;
};

/// A backup or a packed copy beside a part would double its rows.
void refuse_copies(const std::vector<fs::path>& files) {
  const std::set<fs::path> all(files.begin(), files.end());
  for (const fs::path& file : files) {
    const std::string stem = file.parent_path() / file.stem();
    std::vector<fs::path> copies;
    for (const char* ending : {"~", ".bak", ".orig", ".tmp", ".gz", ".bz2", ".zst"}) {
      copies.emplace_back(file.native() + ending);
    }
    if (file.extension() != ".parquet" && !has_digits(file.stem().native())) {
      copies.emplace_back(stem + ".parquet");
    }
    // These are also what a second download with new rows is called.
    for (const char* mark : {" (1)", " - Copy", " copy"}) {
      if (fs::path copy = stem + mark + file.extension().native();
          all.contains(copy) && have_same_bytes(file, copy)) {
        copies.push_back(std::move(copy));
      }
    }
    for (const fs::path& copy : copies) {
      if (all.contains(copy)) {
        throw UserError(copy.string(), ": is a copy of ", file.filename().string(),
                        " by its name, and its rows would count twice; move one, or use a glob");
      }
    }
  }
}

}  // namespace

std::vector<fs::path> input_files(const std::string& path) {
  Collector found;
  try {
    if (fs::is_directory(path)) {
      refuse_versioned_parents(path);
    }
    if (fs::exists(path)) {
      found.add(path);
    } else {
      const bool names_hidden = is_hidden(path);
      for (const fs::path& match : expand_glob(path)) {
        refuse_versioned_parents(match);
        is_hidden(match) && !names_hidden ? note_hidden(match) : found.add(match);
      }
    }
  } catch (const fs::filesystem_error& error) {
    throw UserError("cannot read ", path, ": ", error.code().message());
  }
  std::vector<fs::path> files = std::move(found.files);
  refuse_copies(files);
  if (files.empty()) {
    throw UserError(path, fs::is_directory(path) ? ": the folder has no files" : ": no such file");
  }
  // part-2 comes before part-10.
  std::ranges::sort(files, [](const fs::path& a, const fs::path& b) {
    return strverscmp(a.c_str(), b.c_str()) < 0;
  });
  return files;
}

std::vector<fs::path> input_files(const std::vector<std::string>& paths) {
  std::vector<fs::path> files;
  for (const std::string& path : paths) {
    std::ranges::move(input_files(path), std::back_inserter(files));
  }
  return files;
}

bool have_same_bytes(const fs::path& a, const fs::path& b) {
  return fs::file_size(a) == fs::file_size(b) && digest_files({a}) == digest_files({b});
}

std::string digest_files(const std::vector<std::string>& paths) {
  uint64_t digest = 0;
  std::string block(1 << 18, '\0');
  for (const fs::path& file : input_files(paths)) {
    std::ifstream stream(file, std::ios::binary);
    while (stream.read(block.data(), std::ssize(block)).gcount() > 0) {
      digest = hash_bytes(std::string_view(block).substr(0, stream.gcount()), digest);
    }
    if (!stream.eof()) {
      throw UserError("cannot read ", file.string(), ": ", std::strerror(errno));
    }
  }
  return concat(std::hex, digest);
}

}  // namespace sparseloom::training
