// Each thread takes whole rows; see gather.h for the work within a row.
#include "csrc/sparse/cpu/gather.h"
#include "csrc/sparse/sampled_matmul_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

template <typename T>
void sample_products(const SampledMatmulArgs& args, HeadGroup group) {
  const PatternView& pattern = args.pattern;
  const DenseRows<const T> q(args.q, args.heads, args.dim);
  const Gathered<T> k({args.k, args.heads, args.dim}, pattern.flat_columns(), group);
  const DenseRows<T> out(args.out, args.heads, 1);

  parallel_for_rows(pattern.crow, pattern.flat_rows(), k.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      q.prefetch_after(row, group);
      for_each_chunk(pattern, row, [&](const Chunk& chunk) {
        const Places places(chunk, Indices{}, pattern.nnz);
        for (int64_t head = group.first; head < group.end; ++head) {
          Math<T> dots[kChunkEntries];
          chunk.dots(k.head(head), q.at(row, head), dots);
          places.for_each(out, head, [&](int64_t i, T& dot) { dot = static_cast<T>(dots[i]); });
        }
      });
    }
  });
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const SampledMatmulArgs& args) {
  dispatch_floating(args.dtype, [&]<typename T>() {
    for_each_head_group<T>(args.pattern, args.heads, args.dim,
                           [&](HeadGroup group) { sample_products<T>(args, group); });
  });
}

}  // namespace sparseloom
