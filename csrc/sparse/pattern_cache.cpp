#include "csrc/sparse/pattern_cache.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>

#include "csrc/core/launch.h"
#include "csrc/core/streams.h"

namespace sparseloom {
namespace {

using CachePointer = std::shared_ptr<PatternCache>;

void release_cache(void* context) { delete static_cast<CachePointer*>(context); }

bool same_elements(const at::Tensor& tensor, const at::Tensor& stored) {
  return tensor.dim() == 1 && tensor.numel() == stored.numel() && tensor.is_contiguous() &&
         tensor.dtype() == stored.dtype() && tensor.const_data_ptr() == stored.const_data_ptr();
}

/// What is kept must serve training too, even if it was first needed in inference mode.
template <typename Result>
Result derive_to_keep(c10::function_ref<Result()> derive) {
  const c10::InferenceMode normal_tensors(false);
  return derive();
}

}  // namespace

Pattern PatternCache::adopt(const at::Tensor& crow, const at::Tensor& col,
                            c10::SymIntArrayRef shape, bool has_repeats) {
  check(crow.device());  // On CUDA, nothing computed under a pending fault may be kept.
  const c10::InferenceMode normal_tensors(false);
  const at::Tensor kept_col = col.is_inference() ? col.clone() : col;
  auto cache =
      std::make_shared<PatternCache>(crow, kept_col, C10_AS_INTARRAYREF_SLOW(shape), has_repeats);
  at::Tensor marked = at::for_blob(crow.data_ptr(), crow.sizes())
                          .context(new CachePointer(std::move(cache)), release_cache)
                          .options(crow.options())
                          .target_device(crow.device())
                          .make_tensor();
  return Pattern::from_stored(std::move(marked), kept_col, shape);
}

PatternCache* PatternCache::of(const at::Tensor& crow) {
  if (!crow.has_storage()) {
    return nullptr;
  }
  const auto* cache = crow.storage().data_ptr().cast_context<CachePointer>(release_cache);
  if (cache == nullptr || !same_elements(crow, (*cache)->crow_)) {
    return nullptr;
  }
  keep_for_current_stream((*cache)->crow_);
  keep_for_current_stream((*cache)->col_);
  return cache->get();
}

PatternCache* PatternCache::of(const Pattern& pattern) {
  PatternCache* cache = of(pattern.stored_crow());
  const bool matches = cache != nullptr && same_elements(pattern.stored_col(), cache->col_) &&
                       pattern.shape().equals(cache->shape_);
  return matches ? cache : nullptr;
}

PatternCache::PatternCache(at::Tensor crow, at::Tensor col, at::IntArrayRef shape, bool has_repeats)
    : crow_(std::move(crow)),
      col_(std::move(col)),
      shape_(shape.vec()),
      has_repeats_(has_repeats) {}

// What was derived together with this pattern can never be asked for again.
PatternCache::~PatternCache() {
  for (const auto& weak_holder : holders_) {
    if (const CachePointer holder = weak_holder.lock()) {
      holder->forget_dead_partners();
    }
  }
}

template <typename Result>
Result PatternCache::kept_in(std::optional<Result>& field, c10::function_ref<Result()> derive) {
  const std::scoped_lock lock(mutex_);
  if (field) {
    of(field->pattern);  // which keeps its indices for this stream too
    return *field;
  }
  Result result = derive_to_keep(derive);
  if (may_keep(result.pattern)) {
    field = result;
  }
  return result;
}

Transposed PatternCache::transposed(c10::function_ref<Transposed()> derive) {
  Transposed result = kept_in(transposed_, derive);
  keep_for_current_stream(result.order);
  return result;
}

Distinct PatternCache::distinct(c10::function_ref<Distinct()> derive) {
  return kept_in(distinct_, derive);
}

Looped PatternCache::looped(c10::function_ref<Looped()> derive) {
  Looped result = kept_in(looped_, derive);
  keep_for_current_stream(result.origins);
  keep_for_current_stream(result.loops);
  return result;
}

Product PatternCache::product_with(PatternCache& other, c10::function_ref<Product()> derive) {
  return shared_with(other, &Partner::multiplied, derive);
}

Union PatternCache::union_with(PatternCache& other, c10::function_ref<Union()> derive) {
  Union result = shared_with(other, &Partner::united, derive);
  keep_for_current_stream(result.plan);
  return result;
}

Intersection PatternCache::intersection_with(PatternCache& other,
                                             c10::function_ref<Intersection()> derive) {
  Intersection result = shared_with(other, &Partner::intersected, derive);
  keep_for_current_stream(result.a_positions);
  keep_for_current_stream(result.b_positions);
  return result;
}

// Deriving and dropping both reach other caches, so neither happens under the lock.
template <typename Result>
Result PatternCache::shared_with(PatternCache& other, std::optional<Result> Partner::* field,
                                 c10::function_ref<Result()> derive) {
  const CachePointer key = other.shared_from_this();
  const auto bring_to_front = [&]() -> Partner& {
    const auto found = std::ranges::find_if(partners_, [&](const Partner& partner) {
      return !partner.cache.owner_before(key) && !key.owner_before(partner.cache);
    });
    if (found == partners_.end()) {
      return partners_.emplace_front(Partner{key});
    }
    partners_.splice(partners_.begin(), partners_, found);
    return *found;
  };

  std::list<Partner> dropped;
  {
    const std::scoped_lock lock(mutex_);
    if (const auto& kept = bring_to_front().*field) {
      return *kept;
    }
    while (partners_.size() > kPartnersKept) {
      dropped.splice(dropped.end(), partners_, std::prev(partners_.end()));
    }
  }
  Result result = derive_to_keep(derive);
  if (!may_keep(result.pattern)) {
    return result;
  }
  other.remember_holder(*this);
  const std::scoped_lock lock(mutex_);
  auto& kept = bring_to_front().*field;
  if (!kept) {
    kept = result;
  }
  return *kept;
}

bool PatternCache::may_keep(const std::optional<Pattern>& derived) const {
  if (derived && generation_ < kGenerationsKept) {
    of(*derived)->generation_ = generation_ + 1;
    return true;
  }
  return !derived;
}

void PatternCache::remember_holder(PatternCache& holder) {
  const CachePointer key = holder.shared_from_this();
  const std::scoped_lock lock(mutex_);
  std::erase_if(holders_, [&](const auto& known) {
    return known.expired() || (!known.owner_before(key) && !key.owner_before(known));
  });
  holders_.emplace_back(key);
}

void PatternCache::forget_dead_partners() {
  std::list<Partner> dropped;
  const std::scoped_lock lock(mutex_);
  for (auto next = partners_.begin(); next != partners_.end();) {
    if (const auto partner = next++; partner->cache.expired()) {
      dropped.splice(dropped.end(), partners_, partner);
    }
  }
}

at::Tensor checked_crow(const Subject& subject, const at::Tensor& crow, int64_t nnz) {
  if (const PatternCache* cache = PatternCache::of(crow); cache != nullptr && cache->nnz() == nnz) {
    return crow;
  }
  at::Tensor contiguous = crow.contiguous();
  check_offsets(subject, contiguous, nnz);
  return contiguous;
}

Pattern checked(std::string_view op, const Pattern& pattern, const std::string& prefix,
                Repeats repeats) {
  const PatternCache* cache = PatternCache::of(pattern);
  if (cache != nullptr && (repeats == Repeats::Allowed || !cache->has_repeats())) {
    return pattern;
  }
  at::Tensor crow = checked_crow({op, prefix + "crow"}, pattern.stored_crow(), pattern.nnz());
  at::Tensor col = pattern.stored_col().contiguous();
  check_indices({op, prefix + "col"}, col, pattern.shape().back(), crow, repeats);
  return Pattern::from_stored(std::move(crow), std::move(col), pattern.sym_shape());
}

PatternView view_of(const Pattern& pattern) {
  return {.crow = indices_of(pattern.stored_crow()),
          .col = indices_of(pattern.stored_col()),
          .batch = pattern.sym_batch().expect_int(),
          .rows = pattern.sym_rows().expect_int(),
          .columns = pattern.sym_columns().expect_int(),
          .nnz = pattern.nnz()};
}

}  // namespace sparseloom
