// How kernels report bad indices. `slot` is the `Fault*` that `raise_faults` handed out.
#pragma once

#include "csrc/core/cuda/launch.cuh"

namespace sparseloom::cuda {
namespace detail {

/// Sets the flag. True for the one thread that was first.
__device__ inline bool claim(FaultFlag flag) { return atomicCAS(flag.is_set, 0, 1) == 0; }

__device__ inline void publish(FaultFlag flag, Fault* slot, const Fault& fault) {
  *slot = fault;
  __threadfence_system();
  *flag.reported = slot;
}

constexpr int kProbesPerThread = 4;

/// Each block probes one stretch. The first block to see a fault then searches from the start, so
/// that a check is one launch and still names the same fault as on the CPU.
template <auto probe, typename Args>
__device__ void search(const Args& args, int64_t count, FaultFlag flag, Fault* slot) {
  const auto is_bad = [&](int64_t i) {
    return i < count && probe(args, i).kind != Fault::Kind::None;
  };
  const int64_t first = static_cast<int64_t>(blockIdx.x) * kProbesPerThread * kBlockSize;
  bool found = false;
#pragma unroll
  for (int step = 0; step < kProbesPerThread; ++step) {
    found |= is_bad(first + step * kBlockSize + threadIdx.x);
  }
  if (!__syncthreads_or(found) || !__syncthreads_or(threadIdx.x == 0 && claim(flag))) {
    return;
  }
  for (int64_t start = 0; start < count; start += kBlockSize) {
    if (__syncthreads_or(is_bad(start + threadIdx.x))) {
      if (threadIdx.x == 0) {
        while (!is_bad(start)) {
          ++start;
        }
        publish(flag, slot, probe(args, start));
      }
      return;
    }
  }
}

}  // namespace detail

/// Reports from any thread; of several reports, an arbitrary one is kept. Later kernels are
/// skipped, but the rest of this one may still run.
__device__ inline void report_fault(FaultFlag flag, Fault* slot, const Fault& fault) {
  if (detail::claim(flag)) {
    detail::publish(flag, slot, fault);
  }
}

/// `i` is in [0, rows + 1]; the last probe is for the end.
__device__ inline Fault probe_offsets(const CheckOffsetsArgs& args, int64_t i) {
  if (i > args.rows) {
    const int64_t last = args.offsets[args.rows];
    return last == args.entries ? Fault{}
                                : Fault{Fault::Kind::WrongEnd, args.rows, last, args.entries};
  }
  const int64_t offset = args.offsets[i];
  if (i == 0) {
    return offset == 0 ? Fault{} : Fault{Fault::Kind::WrongStart, 0, offset};
  }
  const int64_t before = args.offsets[i - 1];
  return offset >= before ? Fault{} : Fault{Fault::Kind::Decreasing, i, offset, before};
}

/// Reports the first fault among `probe(i)`, if this thread has one at `position`. For a kernel
/// that checks along the way.
template <typename Probe>
__device__ void report_first_up_to(FaultFlag flag, Fault* slot, int64_t position,
                                   const Probe& probe) {
  if (probe(position).kind != Fault::Kind::None && detail::claim(flag)) {
    int64_t first = 0;
    while (probe(first).kind == Fault::Kind::None) {
      ++first;
    }
    detail::publish(flag, slot, probe(first));
  }
}

/// Reports the first fault among `probe(args, i)`, a device function, for `i` in [0, count).
template <auto probe, typename Args>
void report_first_fault(CudaContext& context, const Args& args, int64_t count, Fault* slot) {
  launch<detail::search<probe, Args>>(context, grid_for(ceil_div(count, detail::kProbesPerThread)),
                                      args, count, context.flag, slot);
}

}  // namespace sparseloom::cuda
