// Values are [nnz, heads]. Each thread takes whole rows. Floats are added in float64.
#include <bit>

#include "csrc/core/cpu/vec.h"
#include "csrc/core/parallel.h"
#include "csrc/sparse/sum_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// The most heads that one pass over a row adds, or the entries of one head that one step adds.
constexpr int64_t kWidth = 16;

/// At least two lanes, since a vector of one is not kept in a register.
template <typename T, int64_t count>
using Totals = Few<std::conditional_t<std::is_integral_v<T>, T, double>, std::max<int>(count, 2)>;

template <int64_t count, typename T>
C10_ALWAYS_INLINE Totals<T, count> load_terms(const T* values) {
  Totals<T, count> terms{};
  for (int64_t i = 0; i < count; ++i) {
    terms[i] = Math<T>(values[i]);
  }
  return terms;
}

/// For one head of floats. Most rows take one step, so that their lengths cost no branches.
template <typename T>
double sum_range(const T* values, int64_t begin, int64_t end, int64_t nnz) {
  using Doubles = at::vec::Vectorized<double>;
  constexpr int64_t kVectors = kWidth / Doubles::size();
  std::array<Doubles, kVectors> totals;
  totals.fill(0);
  const auto add = [&](const T* step, int64_t count) __attribute__((always_inline)) {
    const auto* mask = &kLaneMasks<double, kWidth>[kWidth - std::min(count, kWidth)];
    for (int64_t i = 0; i < kVectors; ++i, step += Doubles::size(), mask += Doubles::size()) {
      totals[i] += std::bit_cast<Doubles>(load_terms<Doubles::size()>(step)) & Doubles::loadu(mask);
    }
  };
  for (; begin < end && begin + kWidth <= nnz; begin += kWidth) {
    add(values + begin, end - begin);
  }
  if (begin < end) {
    std::array<T, kWidth> last{};
    std::copy(values + begin, values + end, last.begin());
    add(last.data(), end - begin);
  }
  for (int64_t i = 1; i < kVectors; ++i) {
    totals[0] += totals[i];
  }
  return sum_lanes(totals[0]);
}

/// Sums the heads from `head` on, in registers, `width` at a time.
template <int64_t width, typename T>
C10_ALWAYS_INLINE void sum_heads(const SumArgs& args, int64_t begin, int64_t end, int64_t head,
                                 T* out) {
  constexpr int64_t kPerVector = std::min(width, kLanes<double>);
  for (; head + width <= args.heads; head += width) {
    const T* values = static_cast<const T*>(args.values) + head;
    Totals<T, kPerVector> totals[width / kPerVector] = {};
    for (int64_t entry = begin; entry < end; ++entry) {
      int64_t position = entry;
      if (args.order.data != nullptr) {
        // These lie at random, and the end of each row stops the processor from running ahead.
        constexpr int64_t kLookahead = 64;
        prefetch<Into::L2>(values +
                           args.order[std::min(entry + kLookahead, args.nnz - 1)] * args.heads);
        position = args.order[entry];
      }
      for (int64_t i = 0; i < width; i += kPerVector) {
        totals[i / kPerVector] += load_terms<kPerVector>(values + position * args.heads + i);
      }
    }
    for (int64_t i = 0; i < width; ++i) {
      out[head + i] = static_cast<T>(static_cast<Math<T>>(totals[i / kPerVector][i % kPerVector]));
    }
  }
  if constexpr (width > 1) {
    sum_heads<width / 2>(args, begin, end, head, out);
  }
}

template <typename T>
C10_NOINLINE void sum_rows(const SumArgs args, int64_t first, int64_t last) {
  T* out = static_cast<T*>(args.out);
  if constexpr (!std::is_integral_v<T>) {
    if (args.heads == 1 && args.order.data == nullptr) {
      for (int64_t row = first; row < last; ++row) {
        out[row] = static_cast<T>(static_cast<Math<T>>(sum_range(
            static_cast<const T*>(args.values), args.crow[row], args.crow[row + 1], args.nnz)));
      }
      return;
    }
  }
  for (int64_t row = first; row < last; ++row) {
    sum_heads<kWidth>(args, args.crow[row], args.crow[row + 1], 0, out + row * args.heads);
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const SumArgs& args) {
  dispatch_all(args.dtype, [&]<typename T>() {
    parallel_for_rows(args.crow, args.rows, args.heads,
                      [&](int64_t first, int64_t last) { sum_rows<T>(args, first, last); });
  });
}

}  // namespace sparseloom
