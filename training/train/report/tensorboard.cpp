#include "training/train/report/tensorboard.h"

#include <bit>

#include "training/io/storage/crc32c.h"

namespace sparseloom::training {
namespace {

enum WireType { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

// Field numbers of tensorflow/core/util/event.proto and framework/summary.proto.
enum EventField { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5 };
enum SummaryField { kValue = 1 };
enum ValueField { kTag = 1, kSimpleValue = 2 };

template <typename T>
std::string little_endian(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) {
    bytes += static_cast<char>(value | 0x80);
  }
  return bytes + static_cast<char>(value);
}

std::string field(int number, WireType type, std::string_view bytes) {
  return varint(number << 3 | type) + (type == kBytes ? varint(bytes.size()) : "") +
         std::string(bytes);
}

std::string with_checksum(const std::string& bytes) {
  return bytes + little_endian<uint32_t>(std::rotr(crc32c(bytes), 15) + 0xA282EAD8);
}

std::string event(double wall_time, const std::string& fields) {
  const std::string message = field(kWallTime, kFixed64, little_endian(wall_time)) + fields;
  return with_checksum(little_endian<uint64_t>(message.size())) + with_checksum(message);
}

}  // namespace

std::string version_event(double wall_time) {
  return event(wall_time, field(kFileVersion, kBytes, "brain.Event:2"));
}

std::string scalar_event(double wall_time, int64_t step, std::string_view tag, float value) {
  const std::string scalar =
      field(kTag, kBytes, tag) + field(kSimpleValue, kFixed32, little_endian(value));
  return event(wall_time, field(kStep, kVarint, varint(step)) +
                              field(kSummary, kBytes, field(kValue, kBytes, scalar)));
}

}  // namespace sparseloom::training
