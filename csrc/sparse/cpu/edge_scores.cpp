// The result is [nnz, heads]. Each thread takes whole rows.
#include <sparseloom/core/cpu/vec.h>
#include <sparseloom/core/parallel.h>
#include <sparseloom/sparse/edge_scores_kernel.h>

#include <vector>

namespace sparseloom {

template <>
void run_cpu<kIsa>(const EdgeScoresArgs& args) {
  const PatternView pattern = args.pattern;
  const int64_t heads = args.heads;
  dispatch_all(args.dtype, [&]<typename T>() {
    // An absent operand is one row of zeros, with a stride of 0.
    const std::vector<T> zeros(heads, T(0));
    const T* u = args.u ? static_cast<const T*>(args.u) : zeros.data();
    const T* v = args.v ? static_cast<const T*>(args.v) : zeros.data();
    const int64_t u_stride = args.u ? heads : 0;
    const int64_t v_stride = args.v ? heads : 0;
    parallel_for_rows(pattern.crow, pattern.flat_rows(), heads, [=](int64_t begin, int64_t end) {
      T* __restrict out = static_cast<T*>(args.out);
      for (int64_t row = begin; row < end; ++row) {
        const T* own = u + row * u_stride;
        const T* matrix = v + pattern.column_base(row) * v_stride;
        const int64_t last = pattern.crow[row + 1];
        for (int64_t entry = pattern.crow[row]; entry < last; ++entry) {
          const T* other = matrix + pattern.col[entry] * v_stride;
          if (heads == 1) {
            out[entry] = static_cast<T>(*own + *other);
            continue;
          }
          for (int64_t head = 0; head < heads; ++head) {
            out[entry * heads + head] = static_cast<T>(own[head] + other[head]);
          }
        }
      }
    });
  });
}

}  // namespace sparseloom
