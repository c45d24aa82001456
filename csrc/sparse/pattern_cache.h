// What a pattern remembers: that its indices passed their checks, and what was derived from them.
//
// The cache is the context of the storage behind the pattern's private `crow`. So it lives and
// dies with the pattern, and a kernel finds it from plain tensors, also inside a compiled graph. A
// user's tensor never has one: it is checked on every call, and may change between calls.
//
// A compiled graph may overwrite what an op returns. So no op with a kernel returns a cached
// tensor; when traced, the functions in transpose.h and union.h give copies.
#pragma once

#include <sparseloom/graph.h>

#include <atomic>
#include <list>
#include <memory>
#include <mutex>

#include "csrc/core/check.h"
#include "csrc/sparse/coalesce.h"
#include "csrc/sparse/pattern_kernel.h"
#include "csrc/sparse/product_pattern.h"
#include "csrc/sparse/transpose.h"
#include "csrc/sparse/union.h"

namespace sparseloom {

class PatternCache : public std::enable_shared_from_this<PatternCache> {
 public:
  /// Makes a pattern with a cache out of valid, contiguous indices that nothing else will write.
  static Pattern adopt(const at::Tensor& crow, const at::Tensor& col, c10::SymIntArrayRef shape,
                       bool has_repeats = false);

  /// Null unless the pattern is exactly one that `adopt` made. Every op asks, so this also keeps
  /// the indices for the current stream.
  static PatternCache* of(const Pattern& pattern);
  static PatternCache* of(const at::Tensor& crow);

  PatternCache(at::Tensor crow, at::Tensor col, at::IntArrayRef shape, bool has_repeats);
  ~PatternCache();

  int64_t nnz() const { return col_.numel(); }
  bool has_repeats() const { return has_repeats_; }

  // Each calls `derive` only if it has not kept the answer.
  Transposed transposed(c10::function_ref<Transposed()> derive);
  Distinct distinct(c10::function_ref<Distinct()> derive);
  Looped looped(c10::function_ref<Looped()> derive);
  Product product_with(PatternCache& other, c10::function_ref<Product()> derive);
  Union union_with(PatternCache& other, c10::function_ref<Union()> derive);
  Intersection intersection_with(PatternCache& other, c10::function_ref<Intersection()> derive);

 private:
  static constexpr size_t kPartnersKept = 4;
  /// A pattern keeps what it derives, which keeps what it derives in turn. Cutting such chains
  /// bounds what `a = a.transpose()` or a running sum leaves behind.
  static constexpr int kGenerationsKept = 8;

  struct Partner {
    std::weak_ptr<PatternCache> cache;
    std::optional<Union> united;
    std::optional<Intersection> intersected;
    std::optional<Product> multiplied;
  };

  template <typename Result>
  Result kept_in(std::optional<Result>& field, c10::function_ref<Result()> derive);
  template <typename Result>
  Result shared_with(PatternCache& other, std::optional<Result> Partner::* field,
                     c10::function_ref<Result()> derive);
  bool may_keep(const std::optional<Pattern>& derived) const;
  void remember_holder(PatternCache& holder);
  void forget_dead_partners();

  const at::Tensor crow_;
  const at::Tensor col_;
  const std::vector<int64_t> shape_;
  const bool has_repeats_;

  std::atomic<int> generation_ = 0;
  std::mutex mutex_;
  std::optional<Transposed> transposed_;
  std::optional<Distinct> distinct_;
  std::optional<Looped> looped_;
  std::list<Partner> partners_;                       // the latest first
  std::vector<std::weak_ptr<PatternCache>> holders_;  // those that have this one as a partner
};

/// Contiguous indices that are safe to give to a kernel. The checks run only without a cache.
at::Tensor checked_crow(const Subject& subject, const at::Tensor& crow, int64_t nnz);
Pattern checked(std::string_view op, const Pattern& pattern, const std::string& prefix = "",
                Repeats repeats = Repeats::Allowed);

/// The pointers of a checked pattern, which must outlive them.
PatternView view_of(const Pattern& pattern);

}  // namespace sparseloom
