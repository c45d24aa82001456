// Takes the activations' gradients from backward, and checks that their sums cannot overflow.
#include <atomic>

#include "csrc/embedding/lookup/cpu/pieces.h"
#include "csrc/embedding/lookup/cpu/rows.h"
#include "csrc/embedding/update/collect_kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {
namespace {

/// Copies rows that lie `stride` apart, and returns whether all their elements are within `limit`.
template <typename M>
bool copy_within(const M* source, int64_t stride, int64_t rows, int64_t dim, M limit, M* out) {
  Vec<M> within = Vec<M>(0) == Vec<M>(0);
  bool tails_are_within = true;
  for (int64_t row = 0; row < rows; ++row, source += stride, out += dim) {
    int64_t column = 0;
    for (; column + kLanes<M> <= dim; column += kLanes<M>) {
      prefetch_ahead(source + column);
      prefetch_ahead(out + column);
      const Vec<M> values = load(source + column);
      within = within & (values.abs() <= Vec<M>(limit));
      store(out + column, values);
    }
    for (; column < dim; ++column) {
      out[column] = source[column];
      tails_are_within &= std::abs(source[column]) <= limit;
    }
  }
  return tails_are_within && (within & Vec<M>(1)).zero_mask() == 0;
}

/// Returns whether a gradient overflowed.
template <typename M>
bool collect(const CollectJob job, int64_t first, int64_t last) {
  constexpr int64_t kBagsPerCheck = 32;
  const auto out_of = [&](int64_t bag) { return static_cast<M*>(job.out) + bag * job.dim; };
  const M limit = job.limit<M>();
  bool overflow = false;
  for (int64_t start = first; start < last; start += kBagsPerCheck) {
    const int64_t stop = std::min(start + kBagsPerCheck, last);
    const M* upstream = static_cast<const M*>(job.upstream) + start * job.stride;
    const int64_t size = (stop - start) * job.dim;
    if (job.upstream == job.out) {
      prefetch<Into::L2>(upstream + size, size);
    }
    const bool is_moderate =
        job.upstream == job.out ? are_within(upstream, size, limit)
        : job.stride == job.dim
            ? copy_within(upstream, 0, 1, size, limit, out_of(start))
            : copy_within(upstream, job.stride, stop - start, job.dim, limit, out_of(start));
    if (job.bags.offsets != nullptr && job.combiner != Combiner::Sum) {
      for (int64_t bag = start; bag < stop; ++bag) {
        divide_row(out_of(bag), job.dim, job.bags.divisor<M>(bag, job.combiner));
      }
    }
    if (is_moderate && job.bags.weights == nullptr) {
      continue;  // Without weights, no divisor is between 0 and 1.
    }
    for (int64_t bag = start; bag < stop; ++bag) {
      const M weight = job.bags.largest_weight<M>(bag);
      if (weight == 0 || !std::isfinite(weight) ||
          !are_within(out_of(bag), job.dim, limit / std::max<M>(weight, 1))) {
        overflow |= weight != 0;
        std::fill_n(out_of(bag), job.dim, 0);
      }
    }
  }
  return overflow;
}

}  // namespace
}  // namespace CPU_CAPABILITY

template <>
void run_cpu<kIsa>(const CollectArgs& args) {
  std::atomic<bool> overflow = false;
  for_each_piece(args.jobs, [&](const CollectJob& job, int64_t first, int64_t last) {
    dispatch_math(job.dtype, [&]<typename M>() {
      if (collect<M>(job, first, last)) {
        overflow = true;
      }
    });
  });
  if (overflow) {
    args.probe.note_overflow();
  }
}

template <>
void run_cpu<kIsa>(const RescaleArgs& args) {
  if (args.fault != nullptr && !std::isfinite(args.probe.value())) {
    *args.fault = {Fault::Kind::NotFinite};
  }
  const double factor = RescaleArgs::factor(args.probe, args.most);
  for (const RescaleJob& job : args.jobs.first(factor == 1 ? 0 : args.jobs.size())) {
    dispatch_math(job.dtype, [&]<typename M>() {
      M* values = static_cast<M*>(job.values);
      parallel_for(job.count, 1, [=](int64_t begin, int64_t end) {
        std::transform(values + begin, values + end, values + begin,
                       [by = static_cast<M>(factor)](M x) { return x * by; });
      });
    });
  }
}

}  // namespace sparseloom
