// Named tensors in the safetensors format, with a version and a checksum in its metadata.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <stdexcept>

#include "training/run/files.h"

namespace sparseloom::training {

using NamedTensors = std::map<std::string, at::Tensor>;
using Metadata = std::map<std::string, std::string>;

struct DamagedFile : std::runtime_error {
  DamagedFile(const std::filesystem::path& path, const std::string& fault)
      : std::runtime_error(path.string() + " is damaged: " + fault) {}
};

/// Streams the tensors out without copying them whole, whichever device they are on.
void write_tensors(const Draft& draft, const NamedTensors& tensors, const Metadata& metadata);

class TensorFile {
 public:
  /// Checks the whole file, so that nothing is loaded from a damaged one.
  explicit TensorFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  const std::string& metadata(const std::string& key) const;

  /// Fills each tensor in place from the stored one of its name and dtype. One that is stored with
  /// another shape, as a table that has grown is, is replaced in the map.
  void read_into(NamedTensors& tensors) const;

 private:
  struct Entry {
    std::string dtype;
    std::vector<int64_t> shape;
    int64_t begin = 0;
    int64_t end = 0;
  };

  void verify(const std::string& header) const;
  void parse(const std::string& header);

  std::filesystem::path path_;
  File file_;
  int64_t data_start_ = 0;
  Metadata metadata_;
  std::map<std::string, Entry> entries_;
};

}  // namespace sparseloom::training
