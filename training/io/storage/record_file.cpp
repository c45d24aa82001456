#include "training/io/storage/record_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "training/io/storage/files.h"
#include "training/io/storage/hash.h"

namespace sparseloom::training {
namespace {

namespace fs = std::filesystem;

struct Trailer {
  RecordFile::Place last;
  uint64_t version = RecordFile::kVersion;
  std::array<char, 8> magic = {'S', 'L', 'O', 'O', 'M', 'D', 'A', 'T'};
};

void check_write(bool succeeded, const std::string& name) {
  if (!succeeded) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + name);
  }
}

[[noreturn]] void damaged(const std::string& name) { throw UserError(name, " is damaged"); }

}  // namespace

RecordFile::RecordFile(int descriptor, std::string name)
    : descriptor_(new int(descriptor),
                  [](const int* owned) {
                    close(*owned);
                    delete owned;
                  }),
      name_(std::move(name)) {}

RecordFile RecordFile::create(const fs::path& folder) {
  const std::string name = "a new file in " + folder.string();
  int descriptor = folder.empty() ? memfd_create("sparseloom", MFD_CLOEXEC)
                                  : ::open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
  if (descriptor < 0) {  // Network file systems have no O_TMPFILE.
    std::string pattern = folder / ".sparseloom-XXXXXX";
    descriptor = mkostemp(pattern.data(), O_CLOEXEC);
    check_write(descriptor >= 0, name);
    unlink(pattern.c_str());
  }
  return {descriptor, name};
}

RecordFile RecordFile::open(const fs::path& file) {
  const int descriptor = ::open(file.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) {
    throw UserError("cannot read ", file.string(), ": ", std::strerror(errno));
  }
  RecordFile result(descriptor, file.string());
  Trailer trailer;
  result.size_ = lseek(descriptor, -static_cast<off_t>(sizeof(trailer)), SEEK_END);
  if (result.size_ < 0 || ::read(descriptor, &trailer, sizeof(trailer)) != sizeof(trailer) ||
      trailer.magic != Trailer{}.magic) {
    damaged(result.name_);
  }
  if (trailer.version < 1 || trailer.version > kVersion) {
    throw UserError(result.name_, " has format version ", trailer.version,
                    ", but this sparseloom reads versions up to ", kVersion);
  }
  result.last_ = trailer.last;
  result.version_ = trailer.version;
  return result;
}

void RecordFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(*descriptor_, bytes.data(), bytes.size(), size_);
    check_write(written > 0, name_);
    bytes.remove_prefix(written);
    size_ += written;
  }
}

RecordFile::Place RecordFile::append_bytes(std::string_view bytes) {
  last_ = {size_, std::ssize(bytes), hash_bytes(bytes)};
  write(bytes);
  return last_;
}

std::unique_ptr<char[]> RecordFile::read_bytes(const Place& place) const {
  if (place.offset < 0 || place.size < 0 || place.size > size_ - place.offset) {
    damaged(name_);
  }
  auto bytes = std::make_unique_for_overwrite<char[]>(place.size);
  for (int64_t done = 0; done < place.size;) {
    const ssize_t count = pread(*descriptor_, &bytes[done], place.size - done, place.offset + done);
    if (count <= 0) {
      damaged(name_);
    }
    done += count;
  }
  if (hash_bytes({bytes.get(), static_cast<size_t>(place.size)}) != place.checksum) {
    damaged(name_);
  }
  return bytes;
}

void RecordFile::discard_up_to(const Place& place) const {
  fallocate(*descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, place.offset + place.size);
}

void RecordFile::publish(const fs::path& file, bool durable) {
  name_ = file.string();
  const Trailer trailer{last_};
  write({reinterpret_cast<const char*>(&trailer), sizeof(trailer)});
  check_write(!durable || fsync(*descriptor_) == 0, name_);

  // A draft needs no second name, which nothing would remove after a kill.
  const std::string staged =
      Draft::target_name(file).empty() ? concat(name_, ".", getpid()) : name_;
  const std::string self = concat("/proc/self/fd/", *descriptor_);
  unlink(staged.c_str());
  if (linkat(AT_FDCWD, self.c_str(), AT_FDCWD, staged.c_str(), AT_SYMLINK_FOLLOW) != 0) {
    // Only a file from O_TMPFILE can be given a name; any other is copied.
    const int copy = ::open(staged.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
    check_write(copy >= 0, name_);
    const RecordFile named(copy, name_);
    for (off_t offset = 0; offset < size_;) {
      check_write(sendfile(copy, *descriptor_, &offset, size_ - offset) > 0, name_);
    }
    descriptor_ = named.descriptor_;
    check_write(!durable || fsync(copy) == 0, name_);
  }
  check_write(rename(staged.c_str(), name_.c_str()) == 0, name_);
}

}  // namespace sparseloom::training
