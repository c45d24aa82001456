#include "training/io/storage/safetensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fcntl.h>

#include <bit>

#include "training/io/storage/crc32c.h"

namespace sparseloom::training {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr const char* kFormatVersion = "1";
constexpr const char* kShardedFormatVersion = "2";
constexpr int64_t kLengthBytes = SafetensorsHeader::kLengthBytes;
constexpr int64_t kMaxHeaderBytes = 16 << 20;
constexpr int64_t kChunkBytes = 4 << 20;

// The checksum opens the header, so it can be verified before anything is parsed. It covers every
// byte after its own digits.
constexpr std::string_view kOpening = R"({"__metadata__":{"crc32c":")";
constexpr size_t kDigits = 8;

std::string hex_digits(uint32_t checksum) {
  std::array<char, kDigits + 1> digits{};
  std::snprintf(digits.data(), digits.size(), "%08x", checksum);
  return digits.data();
}

/// Calls `visit` on consecutive views of a contiguous tensor's elements.
template <typename Visit>
void for_each_chunk(const at::Tensor& tensor, Visit visit) {
  const at::Tensor elements = tensor.detach().view(-1);
  const int64_t step = kChunkBytes / elements.element_size();
  for (int64_t start = 0; start < elements.numel(); start += step) {
    visit(elements.slice(0, start, start + step));
  }
}

std::span<char> bytes_of(const at::Tensor& tensor) {
  return {static_cast<char*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace

std::string write_tensors(const Draft& draft, const NamedTensors& tensors,
                          const Metadata& metadata) {
  // Wider elements come first, which aligns every tensor for readers that map the file.
  std::vector<std::pair<std::string, at::Tensor>> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const auto& named) { return named.second.element_size(); });

  SafetensorsHeader description{.metadata = metadata};
  description.metadata["crc32c"] = hex_digits(0);
  description.metadata["version"] =
      std::string(metadata.contains(kShardsKey) ? kShardedFormatVersion : kFormatVersion);
  for (const auto& [name, tensor] : ordered) {
    description.add(name, tensor.scalar_type(), tensor.sizes());
  }
  const std::string header = description.text(/*least_bytes=*/0, /*first_key=*/"crc32c");

  File file = draft.create();
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{header.size()});
  file.write({length.data(), length.size()});
  file.write(header);
  uint32_t checksum = crc32c(std::string_view(header).substr(kOpening.size() + kDigits));
  for (const auto& [name, tensor] : ordered) {
    for_each_chunk(tensor.contiguous(), [&](const at::Tensor& chunk) {
      const at::Tensor on_host = chunk.cpu();
      const std::string_view bytes(bytes_of(on_host).data(), on_host.nbytes());
      checksum = crc32c(bytes, checksum);
      file.write(bytes);
      if (std::ssize(bytes) == kChunkBytes) {
        file.start_sync();
      }
    });
  }
  file.write_at(kLengthBytes + kOpening.size(), hex_digits(checksum));
  return hex_digits(checksum);
}

TensorFile::TensorFile(const std::filesystem::path& path, bool is_trusted)
    : path_(path), file_(path, O_RDONLY) {
  std::array<char, kLengthBytes> length_bytes{};
  if (file_.size() < kLengthBytes) {
    throw DamagedFile(path_, "it is too short");
  }
  file_.read_at(0, length_bytes);
  const auto length = std::bit_cast<int64_t>(length_bytes);
  if (length < 0 || length % kLengthBytes != 0 ||
      length > std::min(kMaxHeaderBytes, file_.size() - kLengthBytes)) {
    throw DamagedFile(path_, "its header has an impossible length");
  }
  std::string header(length, '\0');
  file_.read_at(kLengthBytes, header);
  data_start_ = kLengthBytes + length;

  if (!is_trusted) {
    verify(header);
  }
  try {
    header_ = SafetensorsHeader::parse(header, file_.size() - data_start_);
  } catch (const SafetensorsHeader::Malformed& error) {
    throw DamagedFile(path_, error.what());
  }
  if (metadata("version") != kFormatVersion && metadata("version") != kShardedFormatVersion) {
    throw std::runtime_error(path_.string() + " has format version " + metadata("version") +
                             ", but this sparseloom reads versions up to " + kShardedFormatVersion);
  }
}

void TensorFile::verify(const std::string& header) const {
  if (!header.starts_with(kOpening) || header.size() < kOpening.size() + kDigits) {
    throw DamagedFile(path_, "it has no checksum");
  }
  uint32_t checksum = 0;
  std::string chunk;
  const int64_t end = file_.size();
  for (int64_t at = kLengthBytes + kOpening.size() + kDigits; at < end; at += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, end - at));
    file_.read_at(at, chunk);
    checksum = crc32c(chunk, checksum);
  }
  if (header.compare(kOpening.size(), kDigits, hex_digits(checksum)) != 0) {
    throw DamagedFile(path_, "its contents do not match their checksum");
  }
}

const std::string& TensorFile::metadata(const std::string& key) const {
  const auto found = header_.metadata.find(key);
  if (found == header_.metadata.end()) {
    throw DamagedFile(path_, "its metadata lacks " + key);
  }
  return found->second;
}

NamedTensors TensorFile::mapped() const {
  const std::shared_ptr<void> memory = file_.map_to_read();
  NamedTensors tensors;
  for (const auto& [name, entry] : header_.entries) {
    tensors[name] = at::from_blob(
        static_cast<char*>(memory.get()) + data_start_ + entry.begin, entry.shape,
        [memory](void*) {}, at::dtype(entry.dtype));
  }
  return tensors;
}

void TensorFile::read_into(NamedTensors& tensors) const {
  for (auto& [name, tensor] : tensors) {
    const auto found = header_.entries.find(name);
    if (found == header_.entries.end()) {
      throw DamagedFile(path_, "it lacks the tensor " + name);
    }
    const SafetensorsHeader::Entry& entry = found->second;
    if (entry.dtype != tensor.scalar_type() || std::ssize(entry.shape) != tensor.dim()) {
      throw DamagedFile(path_,
                        "the tensor " + name + " has the wrong type or number of dimensions");
    }
    if (tensor.sizes() != entry.shape) {
      tensor = at::empty(entry.shape, tensor.options());
    }
  }
  for (const auto& [name, tensor] : tensors) {
    int64_t offset = data_start_ + header_.entries.at(name).begin;
    for_each_chunk(tensor, [&](const at::Tensor& chunk) {
      const at::Tensor on_host =
          chunk.is_cpu() ? chunk : at::empty(chunk.sizes(), chunk.options().device(at::kCPU));
      file_.read_at(offset, bytes_of(on_host));
      chunk.copy_(on_host);
      offset += chunk.nbytes();
    });
  }
}

}  // namespace sparseloom::training
