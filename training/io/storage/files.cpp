#include "training/io/storage/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace sparseloom::training {

namespace fs = std::filesystem;

File::File(fs::path path, int flags)
    : path_(std::move(path)),
      // Opened anew, a redirected standard output would get an offset of its own.
      descriptor_(path_ == "/dev/stdout" ? ::fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)
                                         : ::open(path_.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) {
    fail("open");
  }
}

File::~File() { ::close(descriptor_); }

void File::fail(const char* action) const {
  const int cause = errno;
  throw std::system_error(cause, std::generic_category(),
                          std::string("cannot ") + action + " " + path_.string());
}

int64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) {
    fail("examine");
  }
  return status.st_size;
}

void File::read_at(int64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count > 0) {
      bytes = bytes.subspan(count);
      offset += count;
    } else if (count == 0) {
      throw std::runtime_error(path_.string() + " ends too early");
    } else if (errno != EINTR) {
      fail("read");
    }
  }
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno != EINTR) {
      fail("write");
    }
  }
}

void File::write_at(int64_t offset, std::string_view bytes) {
  if (::lseek(descriptor_, offset, SEEK_SET) < 0) {
    fail("write");
  }
  write(bytes);
}

void File::start_sync() { ::sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE); }

void File::sync() {
  // EINVAL comes from file systems that have nothing to flush.
  if (::fsync(descriptor_) != 0 && errno != EINVAL) {
    fail("write");
  }
}

std::shared_ptr<void> File::map(int64_t size) {
  // Without the reservation, a full disk would be a crash at some later write.
  errno = ::posix_fallocate(descriptor_, 0, size);
  if (errno != 0) {
    fail("write");
  }
  return map(size, PROT_READ | PROT_WRITE);
}

std::shared_ptr<void> File::map_to_read() const { return map(size(), PROT_READ); }

std::shared_ptr<void> File::map(int64_t size, int protection) const {
  void* memory = ::mmap(nullptr, size, protection, MAP_SHARED, descriptor_, 0);
  if (memory == MAP_FAILED) {
    fail("map");
  }
  return {memory, [size](void* mapped) { ::munmap(mapped, size); }};
}

bool File::try_lock() {
  if (::flock(descriptor_, LOCK_EX | LOCK_NB) == 0) {
    struct stat status{};
    return ::fstat(descriptor_, &status) == 0 && status.st_nlink > 0;
  }
  if (errno != EWOULDBLOCK) {
    fail("lock");
  }
  return false;
}

LockFile::LockFile(fs::path path)
    : path_(std::move(path)),
      file_(path_, O_RDWR | O_CREAT | O_NOFOLLOW),
      is_held_(file_.try_lock()) {}

LockFile::~LockFile() {
  if (is_held_) {
    ::unlink(path_.c_str());
  }
}

constexpr std::string_view kDraftPrefix = ".draft-";

std::optional<Access> Access::of(const fs::path& file) {
  struct stat status{};
  if (::stat(file.c_str(), &status) != 0) {
    return std::nullopt;
  }
  return Access{status.st_mode & ACCESSPERMS, status.st_uid, status.st_gid};
}

Draft::Draft(const fs::path& target, std::optional<Access> access)
    : target_(target), path_(target) {
  // Standard output may lead to a regular file, which the shell holds open.
  if (target != "/dev/stdout" && (!fs::exists(target) || fs::is_regular_file(target))) {
    target_ = fs::weakly_canonical(fs::absolute(target));
    path_ = target_.parent_path() / (std::string(kDraftPrefix) + std::to_string(::getpid()) + "-" +
                                     target_.filename().string());
    access_ = access ? access : Access::of(target_);
  }
  if (access_) {
    // Private from the start, since one who opens it now could go on reading.
    ::close(::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  }
}

Draft::~Draft() {
  if (path_ != target_) {
    std::error_code ignored;
    fs::remove(path_, ignored);
  }
}

File Draft::create() const {
  return {path_, O_WRONLY | (path_ == target_ ? O_APPEND : O_CREAT | O_TRUNC)};
}

void Draft::commit() {
  if (path_ != target_) {
    File(path_, O_RDONLY).sync();
    if (access_) {
      // Only root may give a file away. What one group was allowed must not pass to another.
      const bool has_group = ::chown(path_.c_str(), access_->owner, access_->group) == 0 ||
                             ::chown(path_.c_str(), -1, access_->group) == 0;
      ::chmod(path_.c_str(), access_->mode & (has_group ? ACCESSPERMS : ~S_IRWXG));
    }
    fs::rename(path_, target_);
    File(target_.parent_path(), O_RDONLY | O_DIRECTORY).sync();
  }
}

void Draft::commit_as(const std::string& filename) {
  target_.replace_filename(filename);
  commit();
}

std::string Draft::target_name(const fs::path& file) {
  const std::string name = file.filename().string();
  const size_t end = name.find_first_not_of("0123456789", kDraftPrefix.size());
  const bool is_draft = name.starts_with(kDraftPrefix) && end > kDraftPrefix.size() &&
                        end < name.size() && name[end] == '-';
  return is_draft ? name.substr(end + 1) : "";
}

std::shared_ptr<void> map_scratch_file(const fs::path& folder, int64_t size) {
  const Draft draft((folder.empty() ? fs::temp_directory_path() : folder) / kScratchName);
  return File(draft.path(), O_RDWR | O_CREAT | O_EXCL).map(std::max<int64_t>(size, 1));
}

bool is_among(const fs::path& file, std::span<const fs::path> files) {
  std::error_code absent;
  return std::ranges::any_of(files,
                             [&](auto& other) { return fs::equivalent(file, other, absent); });
}

std::string read_file(const fs::path& path) {
  const File file(path, O_RDONLY);
  std::string bytes(file.size(), '\0');
  file.read_at(0, bytes);
  return bytes;
}

}  // namespace sparseloom::training
