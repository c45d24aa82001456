// Each thread takes whole rows; see gather.h for the work within a row.
#include <sparseloom/core/parallel.h>
#include <sparseloom/sparse/cpu/gather.h>
#include <sparseloom/sparse/sampled_matmul_kernel.h>

namespace sparseloom {

template <>
void run_cpu<kIsa>(const SampledMatmulArgs& args) {
  const PatternView& pattern = args.pattern;
  const int64_t heads = args.heads;
  dispatch_floating(args.dtype, [&]<typename T>() {
    const DenseRows<T> q(args.q, heads, args.dim);
    const DenseRows<T> k(args.k, heads, args.dim);
    parallel_for_rows(pattern.crow, pattern.flat_rows(), q.width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for_each_chunk(pattern, row, [&](const Chunk& chunk) {
          T* out = static_cast<T*>(args.out) + chunk.begin * heads;
          for (int64_t head = 0; head < heads; ++head) {
            Math<T> dots[kChunkEntries];
            chunk.dots(k.head(head), q.at(row, head), dots);
            for (int64_t i = 0; i < chunk.count; ++i) {
              out[i * heads + head] = static_cast<T>(dots[i]);
            }
          }
        });
      }
    });
  });
}

}  // namespace sparseloom
