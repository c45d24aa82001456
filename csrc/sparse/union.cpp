#include "csrc/core/launch.h"
#include "csrc/sparse/merge.h"
#include "csrc/sparse/pattern_cache.h"
#include "csrc/sparse/pattern_op.h"

namespace sparseloom {
namespace {

/// Two checked patterns, and their caches if both have one.
struct Pair {
  Pair(std::string_view op, const Pattern& first, const Pattern& second)
      : a(checked(op, first, "a_", Repeats::Refused)),
        b(checked(op, second, "b_", Repeats::Refused)) {}

  bool is_cached() const { return a_cache != nullptr && b_cache != nullptr; }

  Pattern result(const at::Tensor& crow, const at::Tensor& col) const {
    return is_cached() ? PatternCache::adopt(crow, col, a.sym_shape())
                       : Pattern::from_stored(crow, col, a.sym_shape());
  }

  Pattern a;
  Pattern b;
  PatternCache* a_cache = PatternCache::of(a);
  PatternCache* b_cache = PatternCache::of(b);
};

void check_pair(std::string_view op, const Pattern& a, const Pattern& b) {
  check_sizes({op, "B"}, "the shape of A,", b.sym_shape(), a.sym_shape());
  check_same_device({op, "B"}, b.stored_col(), a.stored_col());
}

Union derive_union(const Pair& pair) {
  const at::Tensor& a_col = pair.a.stored_col();
  const at::Tensor& b_col = pair.b.stored_col();
  const int64_t most_entries = a_col.numel() + b_col.numel();
  const at::ScalarType index_type = most_entries > std::numeric_limits<int32_t>::max()
                                        ? at::kLong
                                        : at::result_type(a_col, b_col);
  const at::Tensor crow =
      empty_output(pair.a.stored_crow().sizes(), a_col.options().dtype(index_type));
  const at::Tensor plan = at::zeros({ceil_div(most_entries, PlanBlock::kEntries), kPlanBlockWords},
                                    a_col.options().dtype(at::kLong));
  launch(crow.device(), UnionArgs{view_of(pair.a), view_of(pair.b), mutable_indices_of(crow),
                                  static_cast<PlanBlock*>(output_of(plan))});
  check(crow.device());  // Learning the size waits for the device anyway.
  const auto nnz = crow[-1].item<int64_t>();
  if (nnz == pair.a.nnz() && index_type == a_col.scalar_type()) {
    return {std::nullopt, plan};
  }
  return {pair.result(crow, merge_indices(plan, nnz, a_col.to(index_type), b_col.to(index_type))),
          plan};
}

Union find_union(const Pair& pair) {
  const auto derive = [&] { return derive_union(pair); };
  return pair.is_cached() ? pair.a_cache->union_with(*pair.b_cache, derive) : derive();
}

Intersection derive_intersection(const Pair& pair) {
  const auto [pattern, plan] = find_union(pair);
  const Pattern merged = pattern.value_or(pair.a);
  const at::Tensor a_positions =
      empty_output({pair.a.nnz() + pair.b.nnz() - merged.nnz()}, plan.options());
  const at::Tensor b_positions = empty_output(a_positions.sizes(), plan.options());
  launch(plan.device(), IntersectionArgs{static_cast<const PlanBlock*>(input_of(plan)),
                                         merged.nnz(), a_positions.mutable_data_ptr<int64_t>(),
                                         b_positions.mutable_data_ptr<int64_t>()});
  check(plan.device());  // An earlier fault would leave these unwritten, and torch indexes by them.
  const at::Tensor& a_crow = pair.a.stored_crow();
  const at::Tensor only_in_a = merged.stored_crow() - pair.b.stored_crow();
  const at::Tensor crow = (a_crow - only_in_a).to(a_crow.dtype());
  return {pair.result(crow, pair.a.stored_col().index_select(0, a_positions)), a_positions,
          b_positions};
}

Intersection find_intersection(const Pair& pair) {
  const auto derive = [&] { return derive_intersection(pair); };
  return pair.is_cached() ? pair.a_cache->intersection_with(*pair.b_cache, derive) : derive();
}

Pair pair_of(std::string_view op, const Pattern& a, const at::Tensor& b_crow,
             const at::Tensor& b_col) {
  const Pattern b = Pattern::from_stored(b_crow, b_col, a.sym_shape());
  check_pair(op, a, b);
  return {op, a, b};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> union_kernel(const Pattern& a,
                                                            const at::Tensor& b_crow,
                                                            const at::Tensor& b_col,
                                                            std::string_view op) {
  const Pair pair = pair_of(op, a, b_crow, b_col);
  const auto [pattern, plan] = find_union(pair);
  if (pattern && !pair.is_cached()) {
    return {pattern->stored_crow(), pattern->stored_col(), plan};
  }
  return {pattern.value_or(pair.a).crow(), pattern.value_or(pair.a).col(), plan.clone()};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> intersection_kernel(
    const Pattern& a, const at::Tensor& b_crow, const at::Tensor& b_col, std::string_view op) {
  const auto [pattern, a_positions, b_positions] = find_intersection(pair_of(op, a, b_crow, b_col));
  return {pattern.crow(), pattern.col(), a_positions.clone(), b_positions.clone()};
}

const PatternOp<decltype(union_kernel)> union_op("sparseloom::_union");
const PatternOp<decltype(intersection_kernel)> intersection_op("sparseloom::_intersection");

}  // namespace

Union union_of(std::string_view op, const Pattern& a, const Pattern& b) {
  check_pair(op, a, b);
  if (is_plain(a) && is_plain(b)) {
    return find_union({op, a, b});
  }
  const auto [crow, col, plan] = union_op(a, b.stored_crow(), b.stored_col(), op);
  return {Pattern::from_stored(crow, col, a.sym_shape()), plan};
}

Intersection intersection_of(std::string_view op, const Pattern& a, const Pattern& b) {
  check_pair(op, a, b);
  if (is_plain(a) && is_plain(b)) {
    return find_intersection({op, a, b});
  }
  const auto [crow, col, a_positions, b_positions] =
      intersection_op(a, b.stored_crow(), b.stored_col(), op);
  return {Pattern::from_stored(crow, col, a.sym_shape()), a_positions, b_positions};
}

at::Tensor union_sources(const at::Tensor& plan, const c10::SymInt& nnz, Side side,
                         const c10::SymInt& missing) {
  const at::Tensor words = plan.narrow(1, side == Side::A ? 0 : 1, 1);
  const at::Tensor bits =
      at::bitwise_right_shift(words, at::arange(PlanBlock::kEntries, plan.options())) & 1;
  const at::Tensor present = bits.flatten().index_select(0, at::arange(nnz, plan.options()));
  return (present.cumsum(0) - 1).masked_fill(present == 0, missing);
}

TORCH_LIBRARY_FRAGMENT(sparseloom, library) {
  define_sized_by_data_op<union_op, union_kernel>(
      library, SPARSELOOM_PATTERN_SCHEMA
      ", Tensor b_crow, Tensor b_col, str op) -> (Tensor, Tensor, Tensor)");
  define_sized_by_data_op<intersection_op, intersection_kernel>(
      library, SPARSELOOM_PATTERN_SCHEMA
      ", Tensor b_crow, Tensor b_col, str op) -> (Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace sparseloom
