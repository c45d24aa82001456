#include "training/data/files/paths.h"

#include <glob.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "training/config/error.h"
#include "training/data/hash.h"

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

/// Spark and Hadoop leave such markers as _SUCCESS and .part-0.crc beside the parts.
bool is_marker(const fs::path& path) {
  const std::string name = path.filename().string();
  return name.starts_with('.') || name.starts_with('_');
}

void collect(const fs::path& path, std::vector<fs::path>& files) {
  if (fs::is_regular_file(path)) {
    files.push_back(path);
    return;
  }
  if (!fs::is_directory(path)) {
    throw UserError(path.string(), ": is not a regular file; data is read more than once");
  }
  for (fs::recursive_directory_iterator entry(path), end; entry != end; ++entry) {
    if (is_marker(*entry)) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      collect(*entry, files);
    }
  }
}

}  // namespace

std::vector<fs::path> input_files(const std::string& path) {
  std::vector<fs::path> files;
  try {
    if (fs::exists(path)) {
      collect(path, files);
    } else {
      for (const fs::path& match : expand_glob(path)) {
        if (!is_marker(match)) {
          collect(match, files);
        }
      }
    }
  } catch (const fs::filesystem_error& error) {
    throw UserError("cannot read ", path, ": ", error.code().message());
  }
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
