#include "training/io/storage/hash.h"

#define XXH_INLINE_ALL
#include <arrow/vendored/xxhash.h>

namespace sparseloom::training {

uint64_t hash_bytes(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace sparseloom::training
