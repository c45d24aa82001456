// Threads take equal ranges of the plan's blocks. With one head, a block's inputs are spread into
// two arrays of 64 with zeros in the gaps, and combining those is a plain vector loop.
#include <sparseloom/core/cpu/vec.h>
#include <sparseloom/core/parallel.h>
#include <sparseloom/sparse/merge_kernel.h>

#include <bit>
#include <cmath>
#include <vector>

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

constexpr int64_t kEntries = PlanBlock::kEntries;

#ifdef CPU_CAPABILITY_AVX2
/// For each mask, the source of every 4-byte lane, or -1 for a gap. An element is `width` lanes.
template <int width>
constexpr auto kSpreadLanes = [] {
  std::array<std::array<int8_t, 8>, 1 << (8 / width)> table{};
  for (size_t mask = 0; mask < table.size(); ++mask) {
    int8_t next = 0;
    for (int lane = 0; lane < 8; ++lane) {
      table[mask][lane] = (mask >> (lane / width) & 1) != 0 ? next++ : -1;
    }
  }
  return table;
}();
#endif

/// Puts consecutive elements of `source` where `bits` are set, and zeros elsewhere.
template <typename T>
C10_ALWAYS_INLINE void spread(uint64_t bits, const T* source, [[maybe_unused]] int64_t readable,
                              T* out) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  if constexpr (sizeof(T) >= 4) {
    if (readable >= kEntries) {
      for (int64_t i = 0; i < kEntries; i += kLanes<T>) {
        const unsigned mask = bits >> i & ((1U << kLanes<T>)-1);
#ifdef CPU_CAPABILITY_AVX512
        const __m512i packed = _mm512_loadu_si512(source);
        _mm512_storeu_si512(out + i, sizeof(T) == 4 ? _mm512_maskz_expand_epi32(mask, packed)
                                                    : _mm512_maskz_expand_epi64(mask, packed));
#else
        const __m256i lanes =
            _mm256_cvtepi8_epi32(_mm_loadu_si64(&kSpreadLanes<sizeof(T) / 4>[mask]));
        const __m256i packed = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i),
                            _mm256_andnot_si256(_mm256_srai_epi32(lanes, 31),
                                                _mm256_permutevar8x32_epi32(packed, lanes)));
#endif
        source += std::popcount(mask);
      }
      return;
    }
  }
#endif
  std::fill_n(out, kEntries, T(0));
  for (; bits != 0; bits &= bits - 1) {
    out[std::countr_zero(bits)] = *source++;
  }
}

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
      for (int64_t head = 0; head < heads; ++head) {
        out[head] = static_cast<T>(combine(left[head], right[head], has_a, has_b));
      }
      a += has_a * heads;
      b += has_b * heads;
    }
  });
}

/// For a `combine(a, b)` that treats a missing side like a 0.
template <typename T, typename Combine>
void replay(const MergeArgs& args, const Combine& combine) {
  const MergeInputs& inputs = args.inputs;
  if (inputs.heads != 1) {
    return replay_entries<T>(args, [=](T a, T b, bool, bool) { return combine(a, b); });
  }
  for_each_block(inputs, [&](int64_t index, const PlanBlock& block, int64_t entries) {
    const T* packed_a = static_cast<const T*>(inputs.a) + block.a_start;
    const T* packed_b = static_cast<const T*>(inputs.b) + block.b_start;
    T* __restrict out = static_cast<T*>(args.out) + index * kEntries;
    for (int64_t i = 0; i < kEntries; i += kCacheLine / sizeof(T)) {
      prefetch_ahead(packed_a + i);
      prefetch_ahead(packed_b + i);
      prefetch_ahead(out + i);
    }
    alignas(64) T a[kEntries];
    alignas(64) T b[kEntries];
    spread(block.in_a, packed_a, inputs.a_nnz - block.a_start, a);
    spread(block.in_b, packed_b, inputs.b_nnz - block.b_start, b);
    const Combine local = combine;
    for (int64_t i = 0; i < entries; ++i) {
      out[i] = static_cast<T>(local(a[i], b[i]));
    }
  });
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

/// One input of the op, as the backward pass sees it.
template <typename T>
struct Operand {
  const T* values;
  uint64_t bits;
  int64_t start;
};

/// Writes one side's gradient for a block. For Add, returns its part of the factor's gradient.
template <typename T>
double side_backward(const MergeInputs& inputs, const Operand<T>& own, const Operand<T>& other,
                     const void* factor, const T* grad_out, T* grad) {
  using M = Math<T>;
  const int64_t heads = inputs.heads;
  const auto for_each_element = [&](const auto& visit) {
    int64_t at = own.start * heads;
    for (uint64_t bits = own.bits; bits != 0; bits &= bits - 1, at += heads) {
      const int entry = std::countr_zero(bits);
      if (heads == 1) {
        visit(at, entry, 0, M(grad_out[entry]));
        continue;
      }
      for (int64_t head = 0; head < heads; ++head) {
        visit(at + head, entry, head, M(grad_out[entry * heads + head]));
      }
    }
  };

  if (inputs.op != MergeOp::Add) {
    const T zero(0);
    for_each_element([&](int64_t at, int entry, int64_t head, M g) {
      const int64_t rival = other.start + std::popcount(other.bits & ((uint64_t{1} << entry) - 1));
      const T* against =
          std::array{&zero, other.values + rival * heads + head}[other.bits >> entry & 1];
      grad[at] = static_cast<T>(extremum_gradient<M>(inputs.op, own.values[at], *against, g));
    });
    return 0;
  }
  const M scale = *static_cast<const M*>(factor);
  for_each_element([&](int64_t at, int, int64_t, M g) { grad[at] = static_cast<T>(scale * g); });
  double dot = 0;
  if (own.values != nullptr) {
    for_each_element([&](int64_t at, int, int64_t, M g) { dot += g * M(own.values[at]); });
  }
  return dot;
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
    for_each_block(inputs, [&](int64_t index, const PlanBlock& block, int64_t) {
      const Operand<T> a{static_cast<const T*>(inputs.a), block.in_a, block.a_start};
      const Operand<T> b{static_cast<const T*>(inputs.b), block.in_b, block.b_start};
      const T* grad_out = static_cast<const T*>(args.grad_out) + index * kEntries * inputs.heads;
      const std::array parts{
          side_backward(inputs, a, b, inputs.alpha, grad_out, static_cast<T*>(args.grad_a)),
          side_backward(inputs, b, a, inputs.beta, grad_out, static_cast<T*>(args.grad_b))};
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
