// The result is [nnz, heads]. Each thread takes whole rows.
#include <vector>

#include "csrc/core/cpu/vec.h"
#include "csrc/core/parallel.h"
#include "csrc/sparse/edge_scores_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// `[rows, heads]`. An absent one is a single row of zeros, with a stride of 0.
template <typename T>
struct Term {
  const T* data;
  int64_t stride;
};

/// Calls `body(heads)`, with a constant for one head, and for the usual few of float32. A loop over
/// so few would cost more than its work.
template <typename T, int64_t usual = std::is_same_v<T, float> ? 8 : 1, typename Body>
void with_heads(int64_t heads, const Body& body) {
  if constexpr (usual == 0) {
    body(heads);
  } else if (heads == usual) {
    body(std::integral_constant<int64_t, usual>{});
  } else {
    with_heads<T, usual / 2>(heads, body);
  }
}

template <typename T, typename Heads>
C10_NOINLINE void score_rows(const PatternView pattern, Heads heads, Term<T> u, Term<T> v,
                             int64_t begin, int64_t end, T* __restrict out) {
  constexpr int64_t kLookahead = 32;
  int64_t entry = pattern.crow[begin];
  for (int64_t row = begin; row < end; ++row) {
    const T* own = u.data + row * u.stride;
    const T* matrix = v.data + pattern.column_base(row) * v.stride;
    for (const int64_t last = pattern.crow[row + 1]; entry < last; ++entry) {
      const int64_t later = pattern.col[std::min(entry + kLookahead, pattern.nnz - 1)];
      __builtin_prefetch(matrix + later * v.stride);
      const T* other = matrix + pattern.col[entry] * v.stride;
      for (int64_t head = 0; head < heads; ++head) {
        out[entry * heads + head] = static_cast<T>(own[head] + other[head]);
      }
    }
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const EdgeScoresArgs& args) {
  dispatch_all(args.dtype, [&]<typename T>() {
    const std::vector<T> zeros(args.heads, T(0));
    const auto term = [&](const void* data) {
      return data ? Term<T>{static_cast<const T*>(data), args.heads} : Term<T>{zeros.data(), 0};
    };
    with_heads<T>(args.heads, [&](auto heads) {
      parallel_for_rows(args.pattern.crow, args.pattern.flat_rows(), heads,
                        [&](int64_t begin, int64_t end) {
                          score_rows(args.pattern, heads, term(args.u), term(args.v), begin, end,
                                     static_cast<T*>(args.out));
                        });
    });
  });
}

}  // namespace sparseloom
