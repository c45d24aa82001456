// The container behind the encoder's file and the cache.
#pragma once

#include <filesystem>
#include <memory>

#include "training/io/storage/archive.h"

namespace sparseloom::training {

/// Checksummed records, then a trailer with the format's version and the place of the last record.
/// A new file has no name until publish(), so a crash leaves nothing half-written under one.
class RecordFile {
 public:
  static constexpr uint64_t kVersion = 2;

  struct Place {
    int64_t offset = 0;
    int64_t size = 0;
    uint64_t checksum = 0;
  };

  /// With no folder, the file is in memory.
  static RecordFile create(const std::filesystem::path& folder);
  /// Throws UserError if the file is missing, damaged or of a later version.
  static RecordFile open(const std::filesystem::path& file);

  template <typename... T>
  Place append(const T&... values) {
    return append_bytes(ArchiveWriter::bytes_of(values...));
  }

  /// May be called from several threads.
  template <typename... T>
  void read(const Place& place, T&... values) const {
    const std::unique_ptr<char[]> bytes = read_bytes(place);
    ArchiveReader({bytes.get(), static_cast<size_t>(place.size)})(values...);
  }

  /// Throws UserError if the record is damaged.
  std::unique_ptr<char[]> read_bytes(const Place& place) const;
  /// Frees the space of a record and of all before it, where the file system can.
  void discard_up_to(const Place& place) const;
  const Place& last() const { return last_; }
  uint64_t version() const { return version_; }

  /// Gives the file its name, in the folder where it was created. `durable` waits for the disk.
  void publish(const std::filesystem::path& file, bool durable);

 private:
  RecordFile(int descriptor, std::string name);
  Place append_bytes(std::string_view bytes);
  void write(std::string_view bytes);

  std::shared_ptr<const int> descriptor_;
  std::string name_;
  int64_t size_ = 0;
  uint64_t version_ = kVersion;
  Place last_;
};

}  // namespace sparseloom::training
