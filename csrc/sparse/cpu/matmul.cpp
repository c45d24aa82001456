#include <sparseloom/sparse/cpu/matmul.h>

namespace sparseloom {

template <>
void run_cpu<kIsa>(const MatmulArgs& args) {
  TORCH_INTERNAL_ASSERT(!args.has_math_values);
  dispatch_floating(args.dtype, [&]<typename T>() {
    DenseRows<const T> values(args.values, args.heads, 1);
    if (args.order.data != nullptr && args.dots != nullptr) {
      // Each dot then replaces its value, for one visit at random instead of two.
      T* dots = static_cast<T*>(args.dots);
      parallel_for(args.pattern.nnz * args.heads, 1, [&](int64_t begin, int64_t end) {
        std::copy(values.data + begin, values.data + end, dots + begin);
      });
      values.data = dots;
    }
    for_each_head_group<T>(args.pattern, args.heads, args.dim,
                           [&](HeadGroup group) { multiply<T>(args, group, values); });
  });
}

}  // namespace sparseloom
