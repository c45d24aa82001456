// Each check first counts faults in loops that vectorise, and searches only if there is one.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <atomic>

#include "csrc/core/check_kernel.h"
#include "csrc/core/cpu/isa.h"
#include "csrc/core/dispatch.h"
#include "csrc/core/parallel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

template <typename Predicate>
int64_t count_if(int64_t begin, int64_t end, const Predicate& predicate) {
  std::atomic<int64_t> total = 0;
  parallel_for(end - begin, 1, [&](int64_t first, int64_t last) {
    int64_t count = 0;
    for (int64_t i = begin + first; i < begin + last; ++i) {
      count += predicate(i);
    }
    total += count;
  });
  return total;
}

/// The first of [begin, end) that satisfies the predicate, or -1.
template <typename Predicate>
int64_t find_if(int64_t begin, int64_t end, const Predicate& predicate) {
  if (count_if(begin, end, predicate) == 0) {
    return -1;
  }
  while (!predicate(begin)) {
    ++begin;
  }
  return begin;
}

template <typename Index>
Fault find_fault(const Index* offsets, const CheckOffsetsArgs& args) {
  if (offsets[0] != 0) {
    return {Fault::Kind::WrongStart, 0, offsets[0]};
  }
  const auto decreases = [=](int64_t i) { return offsets[i] < offsets[i - 1]; };
  if (const int64_t i = find_if(1, args.rows + 1, decreases); i >= 0) {
    return {Fault::Kind::Decreasing, i, offsets[i], offsets[i - 1]};
  }
  if (offsets[args.rows] != args.entries) {
    return {Fault::Kind::WrongEnd, args.rows, offsets[args.rows], args.entries};
  }
  return {};
}

template <typename Index>
Fault find_fault(const Index* indices, const CheckIndicesArgs& args) {
  const auto outside = [=, limit = static_cast<uint64_t>(args.limit)](int64_t i) {
    return static_cast<uint64_t>(indices[i]) >= limit;
  };
  if (const int64_t i = find_if(0, args.entries, outside); i >= 0) {
    return {Fault::Kind::OutOfRange, i, indices[i], args.limit};
  }
  if (args.offsets.data == nullptr) {
    return {};
  }
  // Rows are sorted exactly when every step down is also the start of a row.
  const Indices offsets = args.offsets;
  const auto steps_down = [=](int64_t i) {
    return args.is_out_of_order(indices[i - 1], indices[i]);
  };
  const auto starts_lower = [&](int64_t row) {
    return offsets[row] > 0 && offsets[row] < offsets[row + 1] && steps_down(offsets[row]);
  };
  if (count_if(1, args.entries, steps_down) == count_if(0, args.rows, starts_lower)) {
    return {};
  }
  for (int64_t row = 0; row < args.rows; ++row) {
    for (int64_t i = offsets[row] + 1; i < offsets[row + 1]; ++i) {
      if (steps_down(i)) {
        return {Fault::Kind::UnsortedInRow, i, indices[i], indices[i - 1], row};
      }
    }
  }
  return {};
}

template <typename Args>
Fault find_fault(Indices indices, const Args& args) {
  return indices.is_64_bit ? find_fault(static_cast<const int64_t*>(indices.data), args)
                           : find_fault(static_cast<const int32_t*>(indices.data), args);
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const CheckOffsetsArgs& args) {
  *args.fault = find_fault(args.offsets, args);
}

template <>
void run_cpu<kIsa>(const CheckIndicesArgs& args) {
  *args.fault = find_fault(args.indices, args);
}

template <>
void run_cpu<kIsa>(const CheckUnmaskedArgs& args) {
  DispatchAll<c10::BFloat16, c10::Half>()(args.dtype, [&]<typename T>() {
    const auto* values = static_cast<const T*>(args.values);
    const int64_t found = find_if(0, args.entries * args.heads,
                                  [=](int64_t i) { return CheckUnmaskedArgs::masks(values[i]); });
    *args.fault = found < 0 ? Fault{} : Fault{Fault::Kind::Masked, found / args.heads};
  });
}

}  // namespace sparseloom
