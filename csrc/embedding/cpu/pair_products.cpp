// Each thread takes whole examples, and keeps a tile of sums in registers. Forward transposes a
// vector's worth of examples, so that each lane follows one and no sum crosses lanes. In backward
// the lanes are a field's columns.
#include <c10/util/Unroll.h>
#include <sparseloom/core/cpu/vec.h>
#include <sparseloom/core/parallel.h>
#include <sparseloom/embedding/pair_products_kernel.h>

#include <vector>

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// Forward makes the products of this many fields with this many others at once.
constexpr int64_t kTileFields = 3;
constexpr int64_t kTileOthers = kIsa == Isa::AVX512 ? 5 : 3;
/// Backward makes this many vectors of the gradients of this many fields at once.
constexpr int64_t kTileVectors = 2;
constexpr int64_t kTileGradients = 6;

/// Calls `body(i)` with constants. A pragma unrolls too late for these tiles to stay in registers.
template <int count>
constexpr c10::ForcedUnroll<count> unroll;

/// For a vector with several uses, which the compiler would load again for each.
template <typename T>
C10_ALWAYS_INLINE Vec<T> in_register(at::vec::Vectorized<T> vector) {
  if constexpr (kIsa == Isa::DEFAULT) {
    return vector;
  } else {
    Few<T, kLanes<T>> lanes = vector;
    asm("" : "+v"(lanes));
    return lanes;
  }
}

template <typename T>
C10_ALWAYS_INLINE void transpose(const T* from, int64_t from_stride, int64_t rows, int64_t columns,
                                 T* to, int64_t to_stride) {
  constexpr int kSide = kLanes<T>;
  if (rows < kSide || columns < kSide) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        to[column * to_stride + row] = from[row * from_stride + column];
      }
    }
    return;
  }
  // One side is a vector long. The last square along the other may overlap the one before.
  const int64_t length = std::max(rows, columns);
  for (int64_t start = 0; start < length; start += kSide) {
    const int64_t at = std::min(start, length - kSide);
    const auto [row, column] = rows > columns ? std::pair(at, 0L) : std::pair(0L, at);
    at::vec::transpose_mxn<T, kSide, kSide>(from + row * from_stride + column, from_stride,
                                            to + column * to_stride + row, to_stride);
  }
}

/// Columns of a few examples, one vector for each.
template <typename T>
class Columns {
 public:
  explicit Columns(int64_t count) : vectors_(count, Vec<T>(0)) {}

  Vec<T>* at(int64_t column) { return vectors_.data() + column; }
  void read(int64_t column, const T* rows, int64_t stride, int64_t examples, int64_t columns) {
    transpose(rows, stride, examples, columns, reinterpret_cast<T*>(at(column)), kLanes<T>);
  }
  void write(int64_t column, T* rows, int64_t stride, int64_t examples, int64_t columns) {
    transpose(reinterpret_cast<const T*>(at(column)), kLanes<T>, columns, examples, rows, stride);
  }

 private:
  std::vector<Vec<T>> vectors_;
};

template <typename T>
const T* values_of(const Field& field, int64_t example) {
  return static_cast<const T*>(field.values) + example * field.stride;
}

/// Writes the products of the fields from `i` on with the earlier ones from `j` on.
/// Meanwhile it calls `fetch(column)` for each column.
template <typename V, typename Fetch>
C10_ALWAYS_INLINE void multiply_fields(const V* fields, int64_t width, int64_t i, int64_t j,
                                       V* products, const Fetch& fetch) {
  V sums[kTileFields * kTileOthers];
  unroll<kTileFields * kTileOthers>([&](int64_t k) { sums[k] = V(0); });
  const V* left = fields + i * width;
  const V* right = fields + j * width;
  for (int64_t column = 0; column < width; ++column, ++left, ++right) {
    fetch(column);
    V factors[kTileFields];
    unroll<kTileFields>([&](int64_t field) { factors[field] = in_register(left[field * width]); });
    unroll<kTileOthers>([&](int64_t other) {
      const V values = in_register(right[other * width]);
      unroll<kTileFields>([&](int64_t field) {
        V& sum = sums[other * kTileFields + field];
        sum = at::vec::fmadd(factors[field], values, sum);
      });
    });
  }
  unroll<kTileFields * kTileOthers>([&](int64_t k) {
    const int64_t field = i + k % kTileFields;
    const int64_t other = j + k / kTileFields;
    if (other < field) {
      products[pairs_among(field) + other] = sums[k];
    }
  });
}

template <typename T>
[[gnu::flatten]] void forward(const PairProductsArgs args, int64_t begin, int64_t end) {
  const int64_t count = std::ssize(args.fields);
  const int64_t width = args.width;
  const int64_t pairs = pairs_among(count);
  // The last tiles reach past the fields.
  Columns<T> fields((count + kTileFields + kTileOthers) * width);
  Columns<T> products(pairs_among(count + kTileFields));
  // A tile requests about as many results as it makes, in a step for each column.
  const int64_t step = kLanes<T> * kTileFields * kTileOthers / width;
  for (int64_t example = begin; example < end; example += kLanes<T>) {
    const int64_t examples = std::min(kLanes<T>, end - example);
    T* out = static_cast<T*>(args.out) + example * args.stride;
    // No processor follows so many streams, so each tile requests a field of the next examples.
    int64_t tile = 0;
    int64_t wanted = 0;
    for (int64_t first = 0; first < count; first += kTileFields) {
      const int64_t last = std::min(first + kTileFields, count) - 1;
      for (int64_t i = first; i <= last; ++i) {
        const Field& field = args.fields[i];
        fields.read(i * width, values_of<T>(field, example), field.stride, examples, width);
      }
      for (int64_t j = 0; j < last; j += kTileOthers, ++tile) {
        const T* next = values_of<T>(args.fields[wanted], example + kLanes<T>);
        wanted = wanted + 1 < count ? wanted + 1 : 0;
        const T* target = out + tile * width * step;
        multiply_fields(fields.at(0), width, first, j, products.at(0), [=](int64_t column) {
          prefetch<Into::L2>(next + column * kLanes<T>);
          prefetch<Into::L2>(target + column * step);
        });
      }
    }
    products.write(0, out, args.stride, examples, pairs);
  }
}

/// `vectors` vectors of the gradients of `tile` fields from `first` on, for one example.
/// `columns` holds those vectors of every field.
template <int64_t tile, int64_t vectors, typename T, typename Write>
C10_ALWAYS_INLINE void sum_gradients(const T* upstream, const Vec<T>* columns, int64_t count,
                                     int64_t first, const Write& write) {
  Vec<T> sums[tile * vectors];
  unroll<tile * vectors>([&](int64_t k) { sums[k] = Vec<T>(0); });
  // Adds `other` to each field `i` of the tile but `skipped`, times `factor_of(i)`.
  const auto add = [&](int64_t other, const auto& factor_of, int64_t skipped = -1) {
    Vec<T> values[vectors];
    unroll<vectors>([&](int64_t v) { values[v] = in_register(columns[other * vectors + v]); });
    unroll<tile * vectors>([&](int64_t k) {
      if (k / vectors != skipped) {
        sums[k] = at::vec::fmadd(Vec<T>(factor_of(k / vectors)), values[k % vectors], sums[k]);
      }
    });
  };
  // The pairs with the fields before the tile, within it, and after it.
  const T* rows = upstream + pairs_among(first);
  const auto row_of = [&](int64_t i) { return rows + i * first + pairs_among(i); };
  for (int64_t other = 0; other < first; ++other) {
    add(other, [&](int64_t i) { return row_of(i)[other]; });
  }
  unroll<tile>([&](int64_t j) {
    add(first + j, [&](int64_t i) { return row_of(std::max(i, j))[first + std::min(i, j)]; }, j);
    asm("" : "+r"(rows));  // Else the compiler keeps each factor for its second use, and spills.
  });
  const T* row = upstream + pairs_among(first + tile) + first;
  for (int64_t other = first + tile; other < count; row += other++) {
    add(other, [&](int64_t i) { return row[i]; });
  }
  unroll<tile * vectors>([&](int64_t k) { write(first + k / vectors, k % vectors, sums[k]); });
}

/// `vectors` vectors from `column` on, of which the last has `lanes` lanes.
template <int64_t vectors, typename T, typename Lanes>
[[gnu::flatten]] C10_NOINLINE void backward_columns(const PairProductsBackwardArgs args,
                                                    int64_t example, int64_t column, Lanes lanes,
                                                    Vec<T>* columns) {
  const int64_t count = std::ssize(args.fields);
  const auto lanes_of = [&](int64_t v) { return v + 1 < vectors ? kLanes<T> : int64_t{lanes}; };
  for (int64_t i = 0; i < count; ++i) {
    const T* values = values_of<T>(args.fields[i], example) + column;
#pragma GCC unroll 2
    for (int64_t v = 0; v < vectors; ++v) {
      columns[i * vectors + v] = Vec<T>::loadu(values + v * kLanes<T>, lanes_of(v));
    }
  }
  const T* upstream = static_cast<const T*>(args.grad_out) + example * args.stride;
  // No processor follows so many streams. So each example requests one field of many later ones.
  const int64_t turn = static_cast<uint32_t>(example) % static_cast<uint32_t>(count);
  const Field wanted = args.fields[turn];
  const int64_t later = (example - turn + count) * wanted.stride + column;
  const int64_t share = count / 2 + 1;  // of an example's upstream gradient, for each field
  const auto write = [&](int64_t i, int64_t v, Vec<T> sum) {
    const Field& field = args.fields[i];  // A copy would go through the stack.
    T* out = static_cast<T*>(field.gradient) + example * field.stride + column;
    sum.store(out + v * kLanes<T>, lanes_of(v));
    if (v * kLanes<T> * sizeof(T) % kCacheLine == 0) {
      const int64_t at = later + i * wanted.stride + v * kLanes<T>;
      prefetch<Into::L2>(static_cast<const T*>(wanted.values) + at);
      prefetch<Into::L2>(static_cast<const T*>(wanted.gradient) + at);
      prefetch_ahead(upstream + args.stride + i * share);
    }
  };
  int64_t first = 0;
  for (; first + kTileGradients <= count; first += kTileGradients) {
    sum_gradients<kTileGradients, vectors>(upstream, columns, count, first, write);
  }
  if (first + kTileGradients / 2 <= count) {
    sum_gradients<kTileGradients / 2, vectors>(upstream, columns, count, first, write);
    first += kTileGradients / 2;
  }
  for (; first < count; ++first) {
    sum_gradients<1, vectors>(upstream, columns, count, first, write);
  }
}

template <typename T>
void backward(const PairProductsBackwardArgs args, int64_t begin, int64_t end) {
  constexpr std::integral_constant<int64_t, kLanes<T>> kAllLanes;
  std::vector<Vec<T>> columns(args.fields.size() * kTileVectors);
  for (int64_t example = begin; example < end; ++example) {
    int64_t column = 0;
    for (; column + kTileVectors * kLanes<T> <= args.width; column += kTileVectors * kLanes<T>) {
      backward_columns<kTileVectors, T>(args, example, column, kAllLanes, columns.data());
    }
    for (; column + kLanes<T> <= args.width; column += kLanes<T>) {
      backward_columns<1, T>(args, example, column, kAllLanes, columns.data());
    }
    if (column < args.width) {
      backward_columns<1, T>(args, example, column, args.width - column, columns.data());
    }
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const PairProductsArgs& args) {
  dispatch_math(args.dtype, [&]<typename T>() {
    parallel_for_pieces(args.examples, kLanes<T>, std::ssize(args.fields) * args.width,
                        [&](int64_t begin, int64_t end) { forward<T>(args, begin, end); });
  });
}

template <>
void run_cpu<kIsa>(const PairProductsBackwardArgs& args) {
  dispatch_math(args.dtype, [&]<typename T>() {
    parallel_for_pieces(args.examples, 1, std::ssize(args.fields) * args.width,
                        [&](int64_t begin, int64_t end) { backward<T>(args, begin, end); });
  });
}

}  // namespace sparseloom
