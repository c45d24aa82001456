#include <sparseloom/safetensors.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace sparseloom {
namespace {

using Malformed = SafetensorsHeader::Malformed;
using DtypeName = std::pair<c10::ScalarType, std::string_view>;

constexpr const char* kMetadataKey = "__metadata__";
constexpr int kMaxHeaderDepth = 4;
constexpr std::array<DtypeName, 7> kDtypeNames = {{{c10::kDouble, "F64"},
                                                   {c10::kFloat, "F32"},
                                                   {c10::kHalf, "F16"},
                                                   {c10::kBFloat16, "BF16"},
                                                   {c10::kLong, "I64"},
                                                   {c10::kInt, "I32"},
                                                   {c10::kByte, "U8"}}};

SafetensorsHeader::Entry parse_entry(const std::string& name, const nlohmann::json& value,
                                     int64_t data_bytes) {
  const auto* known =
      std::ranges::find(kDtypeNames, value.at("dtype").get<std::string>(), &DtypeName::second);
  SafetensorsHeader::Entry entry{.dtype = known != kDtypeNames.end() ? known->first : c10::kByte,
                                 .shape = value.at("shape"),
                                 .begin = value.at("data_offsets").at(0),
                                 .end = value.at("data_offsets").at(1)};
  if (entry.begin < 0 || entry.begin > entry.end || entry.end > data_bytes) {
    throw Malformed("the tensor " + name + " lies outside the file");
  }
  uint64_t bytes = c10::elementSize(entry.dtype);
  bool fits = known != kDtypeNames.end() && entry.begin % bytes == 0;
  for (const int64_t size : entry.shape) {
    fits = fits && size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes);
  }
  if (!fits || std::cmp_not_equal(entry.end - entry.begin, bytes)) {
    throw Malformed("the tensor " + name + " has the wrong type or size");
  }
  return entry;
}

/// For Python: the text, and where each tensor begins. Only the tensors' types and shapes are used.
std::tuple<std::string, std::vector<int64_t>> describe_tensors(
    const c10::Dict<std::string, at::Tensor>& tensors,
    const c10::Dict<std::string, std::string>& metadata, int64_t least_bytes) {
  SafetensorsHeader header;
  std::vector<int64_t> starts;
  for (const auto& item : metadata) {
    header.metadata.emplace(item.key(), item.value());
  }
  for (const auto& item : tensors) {
    starts.push_back(header.data_bytes);
    header.add(item.key(), item.value().scalar_type(), item.value().sizes());
  }
  return {header.text(least_bytes), std::move(starts)};
}

bool describe_the_same(const std::string& found, const std::string& wanted) {
  try {
    return SafetensorsHeader::parse(found, INT64_MAX) ==
           SafetensorsHeader::parse(wanted, INT64_MAX);
  } catch (const Malformed&) {
    return false;
  }
}

}  // namespace

SafetensorsHeader SafetensorsHeader::parse(std::string_view text, int64_t data_bytes) try {
  const auto description = nlohmann::json::parse(text, [](int depth, auto, auto&) {
    if (depth > kMaxHeaderDepth) {
      throw Malformed("its header is nested too deeply");
    }
    return true;
  });
  SafetensorsHeader header{.data_bytes = data_bytes};
  for (const auto& [name, value] : description.items()) {
    if (name == kMetadataKey) {
      value.get_to(header.metadata);
    } else {
      header.entries.emplace(name, parse_entry(name, value, data_bytes));
    }
  }
  return header;
} catch (const nlohmann::json::exception&) {
  throw Malformed("its header is not that of a safetensors file");
}

void SafetensorsHeader::add(const std::string& name, c10::ScalarType dtype,
                            c10::IntArrayRef shape) {
  TORCH_CHECK(std::ranges::count(kDtypeNames, dtype, &DtypeName::first) > 0, "tensors of ", dtype,
              " cannot be stored");
  const int64_t begin = data_bytes;
  data_bytes += c10::multiply_integers(shape) * static_cast<int64_t>(c10::elementSize(dtype));
  entries[name] = {dtype, shape.vec(), begin, data_bytes};
}

std::string SafetensorsHeader::text(int64_t least_bytes, const std::string& first_key) const {
  nlohmann::ordered_json description;
  if (metadata.contains(first_key)) {
    description[kMetadataKey][first_key] = "";
  }
  description[kMetadataKey].update(metadata);
  for (const auto& [name, entry] : entries) {
    description[name] = {
        {"dtype", std::ranges::find(kDtypeNames, entry.dtype, &DtypeName::first)->second},
        {"shape", entry.shape},
        {"data_offsets", {entry.begin, entry.end}}};
  }
  std::string result = description.dump();
  result.resize(std::max((std::ssize(result) + 7) / 8 * 8, least_bytes), ' ');
  return result;
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  library.def("_safetensors_header", &describe_tensors);
  library.def("_safetensors_headers_agree", &describe_the_same);
}

}  // namespace sparseloom
