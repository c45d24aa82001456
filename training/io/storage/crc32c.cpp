#include "training/io/storage/crc32c.h"

#include <array>
#include <cstring>

namespace sparseloom::training {
namespace {

constexpr std::array<uint32_t, 256> kRemainders = [] {
  std::array<uint32_t, 256> remainders{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (int bit = 0; bit < 8; ++bit) {
      remainder = (remainder >> 1) ^ (remainder & 1 ? 0x82F63B78 : 0);
    }
    remainders[byte] = remainder;
  }
  return remainders;
}();

#ifdef __x86_64__
/// Consumes whole words from the front of `bytes`.
[[gnu::target("sse4.2")]] uint32_t consume_words(std::string_view& bytes, uint64_t state) {
  for (uint64_t word = 0; bytes.size() >= sizeof word; bytes.remove_prefix(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    state = __builtin_ia32_crc32di(state, word);
  }
  return state;
}
#endif

}  // namespace

uint32_t crc32c(std::string_view bytes, uint32_t before) {
  uint32_t state = ~before;
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) {
    state = consume_words(bytes, state);
  }
#endif
  for (const char byte : bytes) {
    state = kRemainders[(state ^ static_cast<uint8_t>(byte)) & 0xFF] ^ (state >> 8);
  }
  return ~state;
}

}  // namespace sparseloom::training
