// Gustavson's method. Each thread takes whole rows of the product, and has one dense row to work
// in.
#include <c10/macros/Macros.h>

#include <algorithm>
#include <type_traits>
#include <utility>
#include <vector>

#include "csrc/core/cpu/isa.h"
#include "csrc/core/dispatch.h"
#include "csrc/core/parallel.h"
#include "csrc/sparse/product_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// A pattern's arrays as pointers, or as Indices. In rows of a few entries their branch counts.
template <typename Array>
struct TypedPattern {
  explicit TypedPattern(const PatternView& view) : crow(typed(view.crow)), col(typed(view.col)) {}

  static Array typed(Indices indices) {
    if constexpr (std::is_pointer_v<Array>) {
      return static_cast<Array>(indices.data);
    } else {
      return indices;
    }
  }

  C10_ALWAYS_INLINE void prefetch_column(int64_t entry) const {
    if constexpr (std::is_pointer_v<Array>) {
      __builtin_prefetch(col + entry);
    }
  }

  Array crow;
  Array col;
};

/// Calls `body.operator()<Array>()`, with a pointer if all the patterns have one type.
template <typename Body>
void with_index_type(std::initializer_list<PatternView> patterns, const Body& body) {
  const auto all_are = [&](bool is_64_bit) {
    return std::ranges::all_of(patterns, [&](const PatternView& pattern) {
      return pattern.crow.is_64_bit == is_64_bit && pattern.col.is_64_bit == is_64_bit;
    });
  };
  all_are(false)  ? body.template operator()<const int32_t*>()
  : all_are(true) ? body.template operator()<const int64_t*>()
                  : body.template operator()<Indices>();
}

/// One head's values.
template <typename T, typename Heads>
struct HeadValues {
  T* first;
  Heads heads;

  C10_ALWAYS_INLINE T& operator[](int64_t entry) const { return first[entry * heads]; }
};

/// From the values of A to those of C, or in backward the reverse. `dense` is zero between rows.
template <bool is_backward, typename T, typename Heads, typename Array>
C10_NOINLINE void multiply_rows(const ProductPatterns patterns, int64_t begin, int64_t end,
                                HeadValues<const T, Heads> input,
                                HeadValues<const T, Heads> b_values, HeadValues<T, Heads> out,
                                T* __restrict dense) {
  constexpr int64_t kAhead = 4;
  const TypedPattern<Array> a(patterns.a), b(patterns.b), c(patterns.c);
  const bool prefetches = !stays_in_cache(patterns.b);
  for (int64_t row = begin; row < end; ++row) {
    const int64_t c_begin = c.crow[row];
    const int64_t c_end = c.crow[row + 1];
    for (int64_t entry = c_begin; is_backward && entry < c_end; ++entry) {
      dense[c.col[entry]] = input[entry];
    }
    const int64_t base = patterns.a.column_base(row);
    for (int64_t entry = a.crow[row], a_end = a.crow[row + 1]; entry < a_end; ++entry) {
      if (prefetches) {
        const int64_t later = b.crow[base + a.col[std::min(entry + kAhead, patterns.a.nnz - 1)]];
        b.prefetch_column(later);
        __builtin_prefetch(b_values.first + later * b_values.heads);
      }
      const int64_t k = base + a.col[entry];
      T value = is_backward ? 0 : input[entry];
      for (int64_t i = b.crow[k], b_end = b.crow[k + 1]; i < b_end; ++i) {
        if constexpr (is_backward) {
          value += dense[b.col[i]] * b_values[i];
        } else {
          dense[b.col[i]] += value * b_values[i];
        }
      }
      if constexpr (is_backward) {
        out[entry] = value;
      }
    }
    for (int64_t entry = c_begin; entry < c_end; ++entry) {
      const T total = std::exchange(dense[c.col[entry]], 0);
      if constexpr (!is_backward) {
        out[entry] = total;
      }
    }
  }
}

template <bool is_backward, typename T>
void multiply_sparse(const ProductPatterns& patterns, const void* input, const void* b, void* out) {
  const auto on_rows = [&](int64_t begin, int64_t end) {
    std::vector<T> dense(patterns.c.columns);
    const auto with = [&]<typename Heads>(Heads heads) {
      with_index_type({patterns.a, patterns.b, patterns.c}, [&]<typename Array>() {
        for (int64_t head = 0; head < heads; ++head) {
          multiply_rows<is_backward, T, Heads, Array>(
              patterns, begin, end, {static_cast<const T*>(input) + head, heads},
              {static_cast<const T*>(b) + head, heads}, {static_cast<T*>(out) + head, heads},
              dense.data());
        }
      });
    };
    patterns.heads == 1 ? with(std::integral_constant<int64_t, 1>()) : with(patterns.heads);
  };
  parallel_for_rows(patterns.a.crow, patterns.a.flat_rows(), cost_of_an_entry_times(patterns.b),
                    on_rows);
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const ProductArgs& args) {
  dispatch_math(args.patterns.dtype, [&]<typename T>() {
    multiply_sparse<false, T>(args.patterns, args.a, args.b, args.c);
  });
}

template <>
void run_cpu<kIsa>(const ProductBackwardArgs& args) {
  dispatch_math(args.patterns.dtype, [&]<typename T>() {
    multiply_sparse<true, T>(args.patterns, args.c, args.b, args.a);
  });
}

}  // namespace sparseloom
