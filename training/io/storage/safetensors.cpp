#include "training/io/storage/safetensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fcntl.h>

#include <bit>
#include <nlohmann/json.hpp>

#include "training/io/storage/crc32c.h"

namespace sparseloom::training {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr const char* kFormatVersion = "1";
constexpr const char* kShardedFormatVersion = "2";
constexpr int64_t kLengthBytes = 8;
constexpr int64_t kMaxHeaderBytes = 16 << 20;
constexpr int kMaxHeaderDepth = 4;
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

constexpr std::array<std::pair<at::ScalarType, std::string_view>, 7> kDtypeNames = {
    {{at::kDouble, "F64"},
     {at::kFloat, "F32"},
     {at::kHalf, "F16"},
     {at::kBFloat16, "BF16"},
     {at::kLong, "I64"},
     {at::kInt, "I32"},
     {at::kByte, "U8"}}};

std::string_view dtype_name(at::ScalarType dtype) {
  const auto* found = std::ranges::find(kDtypeNames, dtype, [](auto& pair) { return pair.first; });
  TORCH_CHECK(found != kDtypeNames.end(), "tensors of ", dtype, " cannot be stored");
  return found->second;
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

  nlohmann::ordered_json description;
  description["__metadata__"] = {
      {"crc32c", hex_digits(0)},
      {"version", metadata.contains(kShardsKey) ? kShardedFormatVersion : kFormatVersion}};
  description["__metadata__"].update(metadata);
  size_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    description[name] = {{"dtype", dtype_name(tensor.scalar_type())},
                         {"shape", tensor.sizes().vec()},
                         {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string header = description.dump();
  header.resize((header.size() + 7) / 8 * 8, ' ');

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
  if (length < 0 || length > std::min(kMaxHeaderBytes, file_.size() - kLengthBytes)) {
    throw DamagedFile(path_, "its header has an impossible length");
  }
  std::string header(length, '\0');
  file_.read_at(kLengthBytes, header);
  data_start_ = kLengthBytes + length;

  if (!is_trusted) {
    verify(header);
  }
  try {
    parse(header);
  } catch (const nlohmann::json::exception&) {
    throw DamagedFile(path_, "its header is not that of a safetensors file");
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

void TensorFile::parse(const std::string& header) {
  const auto description = nlohmann::json::parse(header, [&](int depth, auto, auto&) {
    if (depth > kMaxHeaderDepth) {
      throw DamagedFile(path_, "its header is nested too deeply");
    }
    return true;
  });
  const int64_t data_bytes = file_.size() - data_start_;
  for (const auto& [name, value] : description.items()) {
    if (name == "__metadata__") {
      metadata_ = value.get<Metadata>();
      continue;
    }
    Entry entry{.dtype = value.at("dtype"),
                .shape = value.at("shape"),
                .begin = value.at("data_offsets").at(0),
                .end = value.at("data_offsets").at(1)};
    if (entry.begin < 0 || entry.begin > entry.end || entry.end > data_bytes) {
      throw DamagedFile(path_, "the tensor " + name + " lies outside the file");
    }
    entries_.emplace(name, std::move(entry));
  }
}

const std::string& TensorFile::metadata(const std::string& key) const {
  const auto found = metadata_.find(key);
  if (found == metadata_.end()) {
    throw DamagedFile(path_, "its metadata lacks " + key);
  }
  return found->second;
}

void TensorFile::check_entry(const std::string& name, const Entry& entry,
                             at::ScalarType dtype) const {
  uint64_t bytes = c10::elementSize(dtype);
  bool fits = entry.dtype == dtype_name(dtype) && (data_start_ + entry.begin) % bytes == 0;
  for (const int64_t size : entry.shape) {
    fits = fits && size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes);
  }
  if (!fits || std::cmp_not_equal(entry.end - entry.begin, bytes)) {
    throw DamagedFile(path_, "the tensor " + name + " has the wrong type or size");
  }
}

NamedTensors TensorFile::mapped() const {
  const std::shared_ptr<void> memory = file_.map_to_read();
  NamedTensors tensors;
  for (const auto& [name, entry] : entries_) {
    const auto* known =
        std::ranges::find(kDtypeNames, entry.dtype, [](auto& pair) { return pair.second; });
    const at::ScalarType dtype = known != kDtypeNames.end() ? known->first : at::kByte;
    check_entry(name, entry, dtype);
    tensors[name] = at::from_blob(
        static_cast<char*>(memory.get()) + data_start_ + entry.begin, entry.shape,
        [memory](void*) {}, at::dtype(dtype));
  }
  return tensors;
}

void TensorFile::read_into(NamedTensors& tensors) const {
  for (auto& [name, tensor] : tensors) {
    const auto found = entries_.find(name);
    if (found == entries_.end()) {
      throw DamagedFile(path_, "it lacks the tensor " + name);
    }
    const Entry& entry = found->second;
    check_entry(name, entry, tensor.scalar_type());
    if (std::ssize(entry.shape) != tensor.dim()) {
      throw DamagedFile(path_, "the tensor " + name + " has the wrong number of dimensions");
    }
    if (tensor.sizes() != entry.shape) {
      tensor = at::empty(entry.shape, tensor.options());
    }
  }
  for (const auto& [name, tensor] : tensors) {
    int64_t offset = data_start_ + entries_.at(name).begin;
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
