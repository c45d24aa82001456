// Values are [nnz, heads]. Each thread takes whole rows, and works through them in blocks that fit
// in L1. A short row is a few whole vectors with no loop for its tail: loads past its end are
// masked, and stores past its end are overwritten by the next row. A block with no room for that
// after it, or of a 16-bit type, goes through padded buffers.
#include <sparseloom/core/parallel.h>
#include <sparseloom/sparse/cpu/exp.h>
#include <sparseloom/sparse/softmax_kernel.h>

#include <cmath>
#include <vector>

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

constexpr int64_t kBlockElements = 1024;
/// Long sums go in parts of this many steps, which keeps their rounding error small.
constexpr int64_t kStepsPerPart = 128;

/// A row with one head: the lanes hold consecutive entries, and a reduction fills all lanes. A step
/// is two vectors, so that most rows take one, unless one vector is wide enough for that.
template <typename T, int64_t vectors>
struct EntryLanes {
  static constexpr int64_t kStep = vectors * kLanes<T>;

  int64_t begin;
  int64_t end;

  template <typename Visit>
  C10_ALWAYS_INLINE void for_each(const Visit& visit) const {
    for (int64_t i = begin; i < end; i += kStep) {
      visit(i);
      if constexpr (vectors == 2) {
        visit(i + kLanes<T>);
      }
    }
  }

  template <typename Term>
  C10_ALWAYS_INLINE Vec<T> sum(const Term& term) const {
    Vec<T> total(0);
    int64_t i = begin;
    while (i + kStep < end) {
      Vec<T> part(0);
      const int64_t stop = std::min(end - kStep, i + kStepsPerPart * kStep);
      for (; i < stop; i += kStep) {
        part += vectors == 2 ? term(i) + term(i + kLanes<T>) : term(i);
      }
      total += part;
    }
    const auto* masks = &kLaneMasks<T, kStep>[kStep - (end - i)];
    Vec<T> last = term(i) & Vec<T>::loadu(masks);
    if constexpr (vectors == 2) {
      last += term(i + kLanes<T>) & Vec<T>::loadu(masks + kLanes<T>);
    }
    total += last;
    return Vec<T>(sum_lanes(total));
  }

  C10_ALWAYS_INLINE Vec<T> max(const T* x) const {
    const Vec<T> lowest(kMinusInfinity<T>);
    Vec<T> result = lowest;
    for_each([&](int64_t i) {
      result = larger(result, Vec<T>::blendv(lowest, load(x + i), lanes_below<T>(end - i)));
    });
    return Vec<T>(max_lanes(result));
  }

  int64_t distinct_lanes() const { return 1; }
};

/// Up to a vector's worth of a row's heads: each lane follows one head down the entries.
template <typename T>
struct HeadLanes {
  int64_t begin;
  int64_t end;
  int64_t heads;
  int64_t lanes;

  template <typename Visit>
  C10_ALWAYS_INLINE void for_each(const Visit& visit) const {
    for (int64_t i = begin; i < end; i += heads) {
      visit(i);
    }
  }

  template <typename Term>
  C10_ALWAYS_INLINE Vec<T> sum(const Term& term) const {
    Vec<T> total(0);
    for (int64_t i = begin; i < end;) {
      Vec<T> part(0);
      for (const int64_t stop = std::min(end, i + kStepsPerPart * heads); i < stop; i += heads) {
        part += term(i);
      }
      total += part;
    }
    return total;
  }

  C10_ALWAYS_INLINE Vec<T> max(const T* x) const {
    Vec<T> result(kMinusInfinity<T>);
    for_each([&](int64_t i) { result = larger(result, load(x + i)); });
    return result;
  }

  int64_t distinct_lanes() const { return lanes; }
};

/// Consecutive whole rows. Offsets count elements from the block's start.
struct Block {
  Indices crow;
  int64_t heads;
  int64_t first_row;
  int64_t last_row;
  int64_t start;
  int64_t size;
  int64_t room;  // how many elements after the block belong to its thread

  template <typename T, typename Visit>
  C10_ALWAYS_INLINE void for_each_row(const Visit visit) const {
    int64_t begin = 0;
    for (int64_t row = first_row; row < last_row; ++row) {
      const int64_t end = crow[row + 1] * heads - start;
      if (kIsa == Isa::AVX512 && heads == 1 && end - begin <= kLanes<T>) {
        visit(EntryLanes<T, 1>{begin, end});
      } else if (heads == 1) {
        visit(EntryLanes<T, 2>{begin, end});
      } else {
        // The last heads go first, since their stores may spill onto the next entry's first.
        for (int64_t head = (heads - 1) / kLanes<T> * kLanes<T>; head >= 0; head -= kLanes<T>) {
          visit(HeadLanes<T>{begin + head, end, heads, std::min(kLanes<T>, heads - head)});
        }
      }
      begin = end;
    }
  }
};

/// A block's part of one array, in the math type `T` and with room after it.
template <typename T>
class Buffer {
 public:
  T* scratch(const Block& block) {
    data_.resize(std::max<size_t>(data_.size(), ceil_div(block.size + kPadding, kLanes<T>)));
    return data();
  }

  template <typename Source>
  const T* to_read(const Block& block, const Source* source) {
    if (const T* direct = in_place(block, source)) {
      return direct;
    }
    at::vec::convert(source + block.start, scratch(block), block.size);
    return data();
  }

  /// Calls `fill(T*)`, and sees that what it writes reaches `target`.
  template <typename Target, typename Fill>
  void write(const Block& block, Target* target, const Fill& fill) {
    T* direct = in_place(block, target);
    fill(direct != nullptr ? direct : scratch(block));
    if (direct == nullptr) {
      at::vec::convert(data(), target + block.start, block.size);
    }
  }

 private:
  static constexpr int64_t kPadding = 2 * kLanes<T>;

  template <typename Stored>
  static auto in_place(const Block& block, Stored* array) {
    if constexpr (std::is_same_v<const Stored, const T>) {
      return block.room >= kPadding ? array + block.start : nullptr;
    } else {
      return nullptr;
    }
  }

  T* data() { return reinterpret_cast<T*>(data_.data()); }

  std::vector<Vec<T>> data_;
};

/// Calls `body(block, buffers...)` for every row, with three buffers that belong to the thread.
template <typename T, typename Args, typename Body>
void for_each_block(const Args& args, const Body& body) {
  const Indices crow = args.crow;
  const int64_t block_entries = kBlockElements / args.heads;
  parallel_for_rows(crow, args.rows, args.heads, [&](int64_t row, int64_t end_row) {
    std::array<Buffer<T>, 3> buffers;
    while (row < end_row) {
      const int64_t limit = crow[row] + block_entries;
      int64_t next = row + 1;
      for (int64_t step = 16; step > 0; step /= 4) {
        while (next + step <= end_row && crow[next + step] <= limit) {
          next += step;
        }
      }
      const int64_t start = crow[row] * args.heads;
      const int64_t end = crow[next] * args.heads;
      body(Block{crow, args.heads, row, next, start, end - start, crow[end_row] * args.heads - end},
           buffers[0], buffers[1], buffers[2]);
      row = next;
    }
  });
}

/// Loops that read and loops that write take turns, so both fetch ahead to keep memory busy.
template <typename T>
C10_ALWAYS_INLINE void store_result(T* element, Vec<T> values) {
  prefetch_ahead(element);
  store(element, values);
}

/// The textbook form, which subtracts the row's maximum.
template <bool log, typename T, typename Row>
C10_NOINLINE void shifted_softmax(const Row row, const T* x, T* y) {
  const Vec<T> shift = softmax_shift(row.max(x));
  const auto power = [&](int64_t i) { return exp_lanes(load(x + i) - shift); };
  const Vec<T> sum = row.sum(power);
  const Vec<T> total = Vec<T>::blendv(sum, Vec<T>(1), sum == Vec<T>(0));
  if constexpr (log) {
    std::array<T, kLanes<T>> logs;
    total.store(logs.data());
    for (int64_t lane = 0; lane < row.distinct_lanes(); ++lane) {
      logs[lane] = std::log(logs[lane]);
    }
    const Vec<T> log_total = row.distinct_lanes() == 1 ? Vec<T>(logs[0]) : load(logs.data());
    row.for_each([&](int64_t i) { store(y + i, load(x + i) - shift - log_total); });
  } else {
    row.for_each([&](int64_t i) { store(y + i, power(i) / total); });
  }
}

template <typename T, typename Row>
C10_ALWAYS_INLINE void divide(const Row& row, const T* powers, Vec<T> total, T* y) {
  if (kIsa == Isa::DEFAULT || row.end - row.begin <= 16 * kLanes<T>) {
    return row.for_each([&](int64_t i) { store_result(y + i, load(powers + i) / total); });
  }
  // A product with the inverse in two parts is as exact as a quotient.
  const Vec<T> inverse = Vec<T>(1) / total;
  const Vec<T> rest = at::vec::fmadd(inverse, total.neg(), Vec<T>(1)) * inverse;
  row.for_each([&](int64_t i) {
    const Vec<T> power = load(powers + i);
    store_result(y + i, at::vec::fmadd(power, inverse, power * rest));
  });
}

/// A row whose plain exponentials sum to a moderate number needs no shift. Nearly all rows do,
/// and then the exponentials of a block are one loop with no regard for rows.
template <typename T>
C10_NOINLINE void softmax_block(const Block block, const T* x, T* powers, T* y) {
  const Vec<T> smallest(0x1p-16);
  const Vec<T> largest(0x1p100);
  for (int64_t i = 0; i < block.size; i += kLanes<T>) {
    prefetch_ahead(x + i);
    store(powers + i, exp_lanes(load(x + i)));
  }
  block.for_each_row<T>([=](const auto& row) {
    const Vec<T> total = row.sum([&](int64_t i) { return load(powers + i); });
    const unsigned immoderate = (((total > smallest) & (total < largest)) & Vec<T>(1)).zero_mask();
    if ((immoderate & ((1U << row.distinct_lanes()) - 1)) == 0) {
      divide(row, powers, total, y);
    } else if (row.begin < row.end) {
      shifted_softmax</*log=*/false>(row, x, y);
    }
  });
}

template <typename T>
C10_NOINLINE void log_softmax_block(const Block block, const T* x, T* y) {
  block.for_each_row<T>([=](const auto& row) { shifted_softmax</*log=*/true>(row, x, y); });
}

template <typename T>
C10_NOINLINE void softmax_backward_block(const Block block, const T* y, const T* g, T* grad) {
  block.for_each_row<T>([=](const auto& row) {
    const Vec<T> dot = row.sum([&](int64_t i) {
      prefetch_ahead(y + i);
      prefetch_ahead(g + i);
      return load(y + i) * load(g + i);
    });
    row.for_each([&](int64_t i) { store_result(grad + i, load(y + i) * (load(g + i) - dot)); });
  });
}

template <typename T>
C10_NOINLINE void log_softmax_backward_block(const Block block, const T* y, const T* g, T* grad) {
  block.for_each_row<T>([=](const auto& row) {
    const Vec<T> total = row.sum([&](int64_t i) { return load(g + i); });
    // The maximum may overlook NaN, so each entry is tested too.
    const Vec<T> masked = (row.max(y) == Vec<T>(kMinusInfinity<T>));
    row.for_each([&](int64_t i) {
      const Vec<T> logs = load(y + i);
      const Vec<T> dead = masked & (logs == Vec<T>(kMinusInfinity<T>));
      store(grad + i, Vec<T>::blendv(load(g + i) - exp_lanes(logs) * total, Vec<T>(0), dead));
    });
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const SoftmaxArgs& args) {
  dispatch_floating(args.dtype, [&]<typename T>() {
    for_each_block<Math<T>>(args, [&](const Block& block, auto& values, auto& powers, auto& out) {
      const Math<T>* x = values.to_read(block, static_cast<const T*>(args.values));
      out.write(block, static_cast<T*>(args.out), [&](Math<T>* y) {
        args.log ? log_softmax_block(block, x, y)
                 : softmax_block(block, x, powers.scratch(block), y);
      });
    });
  });
}

template <>
void run_cpu<kIsa>(const SoftmaxBackwardArgs& args) {
  dispatch_floating(args.dtype, [&]<typename T>() {
    for_each_block<Math<T>>(
        args, [&](const Block& block, auto& out, auto& grad_out, auto& grad_values) {
          const Math<T>* y = out.to_read(block, static_cast<const T*>(args.out));
          const Math<T>* g = grad_out.to_read(block, static_cast<const T*>(args.grad_out));
          grad_values.write(block, static_cast<T*>(args.grad_values), [&](Math<T>* grad) {
            args.log ? log_softmax_backward_block(block, y, g, grad)
                     : softmax_backward_block(block, y, g, grad);
          });
        });
  });
}

}  // namespace sparseloom
