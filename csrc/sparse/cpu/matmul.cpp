// Each thread takes whole rows of the result; see gather.h for the work within a row.
#include <sparseloom/core/parallel.h>
#include <sparseloom/sparse/cpu/gather.h>
#include <sparseloom/sparse/matmul_kernel.h>

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

template <typename T>
void matmul_rows(const MatmulArgs& args, int64_t begin, int64_t end) {
  const int64_t heads = args.heads;
  const Indices order = args.order;
  const DenseRows<T> x(args.x, heads, args.dim);
  const DenseRows<T> y(args.y, heads, args.dim);
  const auto* values = static_cast<const T*>(args.values);
  auto* dots = static_cast<T*>(args.dots);
  const int64_t last_entry = args.pattern.nnz - 1;
  const auto place = [=](int64_t entry) { return (order.data ? order[entry] : entry) * heads; };
  std::vector<Math<T>> total(x.width);

  for (int64_t row = begin; row < end; ++row) {
    for_each_chunk(args.pattern, row, [&](const Chunk& chunk) {
      for (int64_t head = 0; head < heads; ++head) {
        Math<T> per_entry[kChunkEntries];
        for (int64_t i = 0; i < chunk.count; ++i) {
          per_entry[i] = values[place(chunk.begin + i) + head];
          if (order.data != nullptr && head == 0) {
            __builtin_prefetch(values +
                               place(std::min(chunk.begin + i + kChunkEntries, last_entry)));
          }
        }
        chunk.accumulate(x.head(head), per_entry, &total[head * args.dim]);
        if (dots != nullptr) {
          chunk.dots(x.head(head), y.at(row, head), per_entry);
          for (int64_t i = 0; i < chunk.count; ++i) {
            dots[place(chunk.begin + i) + head] = static_cast<T>(per_entry[i]);
          }
        }
      }
    });
    flush(total.data(), x.width, 1, static_cast<T*>(args.out) + row * x.width);
  }
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const MatmulArgs& args) {
  dispatch_floating(args.dtype, [&]<typename T>() {
    parallel_for_rows(args.pattern.crow, args.pattern.flat_rows(), args.heads * args.dim,
                      [&](int64_t begin, int64_t end) { matmul_rows<T>(args, begin, end); });
  });
}

}  // namespace sparseloom
