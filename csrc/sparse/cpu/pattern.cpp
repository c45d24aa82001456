#include <algorithm>

#include "csrc/core/cpu/isa.h"
#include "csrc/core/parallel.h"
#include "csrc/sparse/pattern_kernel.h"

namespace sparseloom {

template <>
void run_cpu<kIsa>(const EntryRowsArgs& args) {
  parallel_for_rows(args.crow, args.rows, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      std::fill(args.out + args.crow[row], args.out + args.crow[row + 1], row);
    }
  });
}

template <>
void run_cpu<kIsa>(const LinearizeArgs& args) {
  int64_t previous = -1;
  for (int64_t tuple = 0; tuple < args.nnz; ++tuple) {
    int64_t key = 0;
    for (int64_t dim = 0; dim < args.rank; ++dim) {
      const int64_t index = args.indices[tuple * args.rank + dim];
      if (index < 0 || index >= args.sizes[dim]) {
        *args.fault = {Fault::Kind::OutOfRange, tuple, index, args.sizes[dim]};
        return;
      }
      key = key * args.sizes[dim] + index;
    }
    if (key <= previous) {
      *args.fault = {Fault::Kind::UnsortedTuples, tuple};
      return;
    }
    args.out[tuple] = previous = key;
  }
}

}  // namespace sparseloom
