#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

namespace sparseloom::training {

/// A digest of the contents and partitions of the files under each key that names some, as in
/// {"data.train": "9f2c..."}.
using Fingerprint = std::map<std::string, std::string>;

/// What a process does about a cache that several may read.
enum class CacheRole {
  kAlone,
  kWriter,  ///< flushes a new one to the disk, for other hosts to see
  kReader,  ///< opens the writer's, and needs no data file
};

struct Encoding;

struct CacheOptions {
  std::filesystem::path folder;
  Fingerprint fingerprint;
  CacheRole role = CacheRole::kAlone;
  /// What a run that is resumed has learned already, from the same data.
  std::shared_ptr<const Encoding> learned;
  /// What the run that this one starts from has learned, from other data.
  std::shared_ptr<const Encoding> former;
};

}  // namespace sparseloom::training
