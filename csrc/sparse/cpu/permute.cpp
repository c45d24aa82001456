// Threads take equal ranges of the order. The usual sizes of an entry are copied without a call.
#include <c10/macros/Macros.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "csrc/core/cpu/isa.h"
#include "csrc/core/parallel.h"
#include "csrc/sparse/permute_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

template <typename Bytes>
C10_NOINLINE void move_entries(const PermuteArgs args, Bytes bytes, int64_t begin, int64_t end) {
  constexpr int64_t kEntriesAhead = 32;
  const auto* values = static_cast<const char*>(args.values);
  auto* out = static_cast<char*>(args.out);
  for (int64_t i = begin; i < end; ++i) {
    const int64_t later = args.order[std::min(i + kEntriesAhead, end - 1)];
    __builtin_prefetch((args.is_inverse ? out : values) + later * bytes);
    if (args.is_inverse) {
      std::memcpy(out + args.order[i] * bytes, values + i * bytes, bytes);
    } else {
      std::memcpy(out + i * bytes, values + args.order[i] * bytes, bytes);
    }
  }
}

template <int64_t bytes = kCacheLine>
void permute(const PermuteArgs& args, int64_t begin, int64_t end) {
  if constexpr (bytes == 1) {
    move_entries(args, args.entry_bytes, begin, end);
  } else if (args.entry_bytes == bytes) {
    move_entries(args, std::integral_constant<int64_t, bytes>{}, begin, end);
  } else {
    permute<bytes / 2>(args, begin, end);
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const PermuteArgs& args) {
  parallel_for(args.count, ceil_div(args.entry_bytes, sizeof(float)),
               [&](int64_t begin, int64_t end) { permute(args, begin, end); });
}

}  // namespace sparseloom
