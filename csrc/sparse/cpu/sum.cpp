// Values are [nnz, heads]. Each thread takes whole rows.
#include <sparseloom/core/cpu/vec.h>
#include <sparseloom/core/parallel.h>
#include <sparseloom/sparse/sum_kernel.h>

#include <vector>

namespace sparseloom {

template <>
void run_cpu<kIsa>(const SumArgs& args) {
  dispatch_all(args.dtype, [&]<typename T>() {
    using Total = std::conditional_t<std::is_integral_v<T>, T, double>;
    const auto [crow, order, heads] = std::tuple(args.crow, args.order, args.heads);
    const auto entry_values = [=, values = static_cast<const T*>(args.values),
                               last = args.nnz - 1](int64_t entry) {
      if (order.data == nullptr) {
        return values + entry * heads;
      }
      // These lie at random, and the end of each row stops the processor from running ahead.
      constexpr int64_t kLookahead = 64;
      prefetch<Into::L2>(values + order[std::min(entry + kLookahead, last)] * heads);
      return values + order[entry] * heads;
    };
    parallel_for_rows(crow, args.rows, heads, [&](int64_t begin, int64_t end) {
      std::vector<Total> totals(heads);
      for (int64_t row = begin; row < end; ++row) {
        T* out = static_cast<T*>(args.out) + row * heads;
        const int64_t last = crow[row + 1];
        if (heads == 1) {
          Total total = 0;
          for (int64_t entry = crow[row]; entry < last; ++entry) {
            total += Math<T>(*entry_values(entry));
          }
          *out = static_cast<T>(static_cast<Math<T>>(total));
          continue;
        }
        for (int64_t entry = crow[row]; entry < last; ++entry) {
          const T* values = entry_values(entry);
          for (int64_t head = 0; head < heads; ++head) {
            totals[head] += Math<T>(values[head]);
          }
        }
        for (int64_t head = 0; head < heads; ++head) {
          out[head] = static_cast<T>(static_cast<Math<T>>(std::exchange(totals[head], 0)));
        }
      }
    });
  });
}

}  // namespace sparseloom
