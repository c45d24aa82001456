// Threads take equal ranges of the plan's blocks. With few heads, a block's inputs are spread into
// two arrays of 64 entries with zeros in the gaps, and combining those is a plain vector loop.
// Backward compresses the gradient to each side's entries, and has such a loop too.
#include <bit>
#include <cmath>
#include <vector>

#include "csrc/core/cpu/map.h"
#include "csrc/core/parallel.h"
#include "csrc/sparse/cpu/spread.h"
#include "csrc/sparse/merge_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

bool fits(uint64_t bits, int64_t start, int64_t size) {
  return start >= 0 && start <= size - std::popcount(bits);
}

/// Calls `body(index, block, entries)` for each block that lies within the inputs.
template <typename Body>
void for_each_block(const MergeInputs& inputs, const Body& body) {
  parallel_for(ceil_div(inputs.nnz, kEntries), kEntries * inputs.heads,
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) {
                   const PlanBlock& block = inputs.plan[i];
                   const int64_t entries = std::min(kEntries, inputs.nnz - i * kEntries);
                   if (fits(block.in_a, block.a_start, inputs.a_nnz) &&
                       fits(block.in_b, block.b_start, inputs.b_nnz) &&
                       std::cmp_less_equal(std::bit_width(block.in_a | block.in_b), entries)) {
                     body(i, block, entries);
                   }
                 }
               });
}

/// `combine(a, b, has_a, has_b)` gets 0 for a missing side.
template <typename T, typename Combine>
void replay_entries(const MergeArgs& args, const Combine& combine) {
  const MergeInputs& inputs = args.inputs;
  const int64_t heads = inputs.heads;
  const std::vector<T> zeros(heads, T(0));
  for_each_block(inputs, [&](int64_t index, const PlanBlock& block, int64_t entries) {
    const T* a = static_cast<const T*>(inputs.a) + block.a_start * heads;
    const T* b = static_cast<const T*>(inputs.b) + block.b_start * heads;
    T* __restrict out = static_cast<T*>(args.out) + index * kEntries * heads;
    for (int64_t i = 0; i < entries; ++i, out += heads) {
      const bool has_a = (block.in_a >> i & 1) != 0;
      const bool has_b = (block.in_b >> i & 1) != 0;
      // Indexing, where a choice would be a branch that is mispredicted half the time.
      const T* left = std::array{zeros.data(), a}[has_a];
      const T* right = std::array{zeros.data(), b}[has_b];
      map_elements(
          heads, out, [=](Math<T> x, Math<T> y) { return combine(x, y, has_a, has_b); }, left,
          right);
      a += has_a * heads;
      b += has_b * heads;
    }
  });
}

/// `Heads` is a constant if there is one head.
template <typename T, typename Heads, typename Combine>
void replay_blocks(const MergeArgs& args, Heads heads, const Combine& combine) {
  const MergeInputs& inputs = args.inputs;
  for_each_block(inputs, [&](int64_t index, const PlanBlock& block, int64_t entries) {
    const T* packed_a = static_cast<const T*>(inputs.a) + block.a_start * heads;
    const T* packed_b = static_cast<const T*>(inputs.b) + block.b_start * heads;
    T* __restrict out = static_cast<T*>(args.out) + index * kEntries * heads;
    for (int64_t i = 0; i < kEntries * heads; i += kCacheLine / sizeof(T)) {
      prefetch_ahead(packed_a + i);
      prefetch_ahead(packed_b + i);
      prefetch_ahead(out + i);
    }
    alignas(kCacheLine) BlockBuffer<T> a;
    alignas(kCacheLine) BlockBuffer<T> b;
    spread(block.in_a, packed_a, inputs.a_nnz - block.a_start, heads, a);
    spread(block.in_b, packed_b, inputs.b_nnz - block.b_start, heads, b);
    map_elements(entries * heads, out, combine, a, b);
  });
}

/// For a `combine(a, b)` that treats a missing side like a 0.
template <typename T, typename Combine>
void replay(const MergeArgs& args, const Combine& combine) {
  const int64_t heads = args.inputs.heads;
  if (heads == 1) {
    replay_blocks<T>(args, std::integral_constant<int64_t, 1>{}, combine);
  } else if (heads <= kMostHeads<T>) {
    replay_blocks<T>(args, heads, combine);
  } else {
    replay_entries<T>(args, [=](Math<T> a, Math<T> b, bool, bool) { return combine(a, b); });
  }
}

template <typename T>
void add(const MergeArgs& args) {
  using M = Math<T>;
  const M alpha = *static_cast<const M*>(args.inputs.alpha);
  const M beta = *static_cast<const M*>(args.inputs.beta);
  if constexpr (std::is_floating_point_v<M>) {
    if (!std::isfinite(alpha) || !std::isfinite(beta)) {
      return replay_entries<T>(args, [=](M a, M b, bool has_a, bool has_b) {
        return (has_a ? alpha * a : 0) + (has_b ? beta * b : 0);
      });
    }
  }
  replay<T>(args, [=](M a, M b) { return alpha * a + beta * b; });
}

/// One input of the op in one block, as the backward pass sees it.
template <typename T>
struct Operand {
  const T* values;
  int64_t nnz;
  uint64_t bits;
  int64_t start;
};

/// Writes the gradients of `count` elements of one side from `at` on. `rivals` are the other side's
/// elements in their places. For Add, returns their part of the factor's gradient.
template <typename T>
C10_ALWAYS_INLINE double write_gradients(MergeOp op, const T* values, const T* rivals,
                                         const void* factor, const T* upstream, int64_t at,
                                         int64_t count, T* __restrict grad) {
  using M = Math<T>;
  if (op != MergeOp::Add) {
    const auto share = [op](M own, M rival, M whole) {
      return extremum_gradient(op, own, rival, whole);
    };
    map_elements(count, grad + at, share, values + at, rivals, upstream);
    return 0;
  }
  const M scale = *static_cast<const M*>(factor);
  map_elements(count, grad + at, [scale](M whole) { return scale * whole; }, upstream);
  return values != nullptr ? dot(upstream, values + at, count) : 0;
}

/// The same for one side of a block. `grad_out` has `readable` entries left, and `zeros` has one
/// for each head.
template <typename T>
double side_backward(const MergeInputs& inputs, const Operand<T>& own, const Operand<T>& other,
                     const void* factor, const T* grad_out, int64_t readable, const T* zeros,
                     T* grad) {
  const MergeOp op = inputs.op;
  const int64_t heads = inputs.heads;
  int64_t at = own.start * heads;
  if (heads <= kMostHeads<T>) {
    alignas(kCacheLine) BlockBuffer<T> upstream;
    alignas(kCacheLine) BlockBuffer<T> rivals;
    if (op != MergeOp::Add) {
      alignas(kCacheLine) BlockBuffer<T> others;
      spread(other.bits, other.values + other.start * heads, other.nnz - other.start, heads,
             others);
      compress(own.bits, others, std::ssize(others) / heads, heads, rivals);
    }
    compress(own.bits, grad_out, readable, heads, upstream);
    return write_gradients(op, own.values, rivals, factor, upstream, at,
                           std::popcount(own.bits) * heads, grad);
  }
  double total = 0;
  for (uint64_t bits = own.bits; bits != 0; bits &= bits - 1, at += heads) {
    const int entry = std::countr_zero(bits);
    const T* rivals = zeros;
    if (op != MergeOp::Add) {
      const int64_t rival = other.start + std::popcount(other.bits & ((uint64_t{1} << entry) - 1));
      rivals = std::array{zeros, other.values + rival * heads}[other.bits >> entry & 1];
    }
    total +=
        write_gradients(op, own.values, rivals, factor, grad_out + entry * heads, at, heads, grad);
  }
  return total;
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const MergeArgs& args) {
  dispatch_all(args.inputs.dtype, [&]<typename T>() {
    using M = Math<T>;
    if (args.inputs.op == MergeOp::Add) {
      add<T>(args);
    } else if (args.inputs.op == MergeOp::Minimum) {
      replay<T>(args, [](M a, M b) { return extremum<MergeOp::Minimum>(a, b); });
    } else {
      replay<T>(args, [](M a, M b) { return extremum<MergeOp::Maximum>(a, b); });
    }
  });
}

template <>
void run_cpu<kIsa>(const MergeBackwardArgs& args) {
  const MergeInputs& inputs = args.inputs;
  dispatch_floating(inputs.dtype, [&]<typename T>() {
    // One pair for each block, so that the sums do not depend on the threads.
    std::vector<std::array<double, 2>> dots(args.grad_factors ? ceil_div(inputs.nnz, kEntries) : 0);
    const std::vector<T> zeros(inputs.heads, T(0));
    for_each_block(inputs, [&](int64_t index, const PlanBlock& block, int64_t /*entries*/) {
      const int64_t readable = inputs.nnz - index * kEntries;
      const Operand<T> a{static_cast<const T*>(inputs.a), inputs.a_nnz, block.in_a, block.a_start};
      const Operand<T> b{static_cast<const T*>(inputs.b), inputs.b_nnz, block.in_b, block.b_start};
      const T* grad_out = static_cast<const T*>(args.grad_out) + index * kEntries * inputs.heads;
      const std::array parts{side_backward(inputs, a, b, inputs.alpha, grad_out, readable,
                                           zeros.data(), static_cast<T*>(args.grad_a)),
                             side_backward(inputs, b, a, inputs.beta, grad_out, readable,
                                           zeros.data(), static_cast<T*>(args.grad_b))};
      if (!dots.empty()) {
        dots[index] = parts;
      }
    });
    for (int side = 0; side < 2 && args.grad_factors != nullptr; ++side) {
      double total = 0;
      for (const auto& parts : dots) {
        total += parts[side];
      }
      static_cast<Math<T>*>(args.grad_factors)[side] = static_cast<Math<T>>(total);
    }
  });
}

}  // namespace sparseloom
