// Named tensors in the safetensors format, with a version and a checksum in its metadata.
#pragma once

#include <ATen/core/Tensor.h>
#include <sparseloom/safetensors.h>

#include <map>
#include <stdexcept>

#include "training/io/storage/files.h"

namespace sparseloom::training {

using NamedTensors = std::map<std::string, at::Tensor>;
using Metadata = std::map<std::string, std::string>;

struct DamagedFile : std::runtime_error {
  using std::runtime_error::runtime_error;
  DamagedFile(const std::filesystem::path& path, const std::string& fault)
      : std::runtime_error(path.string() + " is damaged: " + fault) {}
};

/// The metadata key of a file whose tensors go on in others. Such a file has format version 2.
inline const std::string kShardsKey = "shards";

/// Streams the tensors out without copying them whole, whichever device they are on. Returns the
/// checksum.
std::string write_tensors(const Draft& draft, const NamedTensors& tensors,
                          const Metadata& metadata);

class TensorFile {
 public:
  /// Checks the whole file, so that nothing is loaded from a damaged one, unless `is_trusted`.
  explicit TensorFile(const std::filesystem::path& path, bool is_trusted = false);

  const std::filesystem::path& path() const { return path_; }
  bool has_metadata(const std::string& key) const { return header_.metadata.contains(key); }
  const std::string& metadata(const std::string& key) const;

  /// Fills each tensor in place from the stored one of its name and dtype. One that is stored with
  /// another shape, as a table that has grown is, is replaced in the map.
  void read_into(NamedTensors& tensors) const;
  /// All tensors, read from the disk only where they are used. They must not be written to.
  NamedTensors mapped() const;

 private:
  void verify(const std::string& header) const;

  std::filesystem::path path_;
  File file_;
  int64_t data_start_ = 0;
  SafetensorsHeader header_;
};

}  // namespace sparseloom::training
