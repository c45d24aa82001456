// Files that are whole or absent, whenever the process dies. Errors name the file and the cause.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace sparseloom::training {

/// An open file descriptor.
class File {
 public:
  /// `flags` are those of open(2).
  File(std::filesystem::path path, int flags);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  int64_t size() const;
  void read_at(int64_t offset, std::span<char> bytes) const;
  void write(std::string_view bytes);
  void write_at(int64_t offset, std::string_view bytes);
  void sync();
  /// Has the disk start on what was written, so that `sync` has less to wait for.
  void start_sync();
  /// Reserves `size` bytes on the disk and maps them. The mapping outlives this object.
  std::shared_ptr<void> map(int64_t size);
  /// The whole file, which must not be written to.
  std::shared_ptr<void> map_to_read() const;
  /// False if another holds the lock, or has removed the file. The system releases it when the
  /// process ends, however it does. On NFS, the file must be open for writing.
  bool try_lock();

 private:
  std::shared_ptr<void> map(int64_t size, int protection) const;
  [[noreturn]] void fail(const char* action) const;

  std::filesystem::path path_;
  int descriptor_;
};

/// A lock whose file is there only while it is held, or after a kill.
class LockFile {
 public:
  explicit LockFile(std::filesystem::path path);
  ~LockFile();

  bool is_held() const { return is_held_; }

 private:
  std::filesystem::path path_;
  File file_;
  bool is_held_;
};

/// Who may use a file.
struct Access {
  mode_t mode;
  uid_t owner;
  gid_t group;

  static std::optional<Access> of(const std::filesystem::path& file);
};

/// A name beside `target` to write under. `commit` moves the file over the target; without it the
/// file is removed. A target that cannot be replaced, such as a pipe, is written directly.
class Draft {
 public:
  /// The file gets the `access` given, or else that of the file which it replaces.
  explicit Draft(const std::filesystem::path& target, std::optional<Access> access = {});
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  const std::filesystem::path& path() const { return path_; }
  File create() const;
  void commit();
  /// Under another name in the same folder.
  void commit_as(const std::string& filename);

  /// The name that a file was to get, if it is called as a draft is; else "".
  static std::string target_name(const std::filesystem::path& file);

 private:
  std::filesystem::path target_;
  std::filesystem::path path_;
  std::optional<Access> access_;
};

inline constexpr const char* kScratchName = "table";

/// Memory that the system pages out to a file in `folder`, which has no name and so never remains.
std::shared_ptr<void> map_scratch_file(const std::filesystem::path& folder, int64_t size);

/// Under any name or link.
bool is_among(const std::filesystem::path& file, std::span<const std::filesystem::path> files);

std::string read_file(const std::filesystem::path& path);

}  // namespace sparseloom::training
