// Ops whose first argument is a pattern. It crosses the dispatcher as `crow, col, shape`.
#pragma once

#include "csrc/core/op.h"
#include "csrc/sparse/operands.h"

#define SPARSELOOM_PATTERN_SCHEMA "(Tensor crow, Tensor col, SymInt[] shape"

namespace sparseloom {

template <typename Signature>
class PatternOp;

template <typename Result, typename... Args>
class PatternOp<Result(const Pattern&, Args...)> {
 public:
  explicit constexpr PatternOp(const char* name) : op_(name) {}

  const char* name() const { return op_.name(); }

  Result operator()(const Pattern& pattern, Args... args) const {
    return op_(pattern.stored_crow(), pattern.stored_col(), pattern.sym_shape(), args...);
  }

  Result below_autograd(const Pattern& pattern, Args... args) const {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return (*this)(pattern, args...);
  }

  template <auto function>
  static Result entry(const at::Tensor& crow, const at::Tensor& col, c10::SymIntArrayRef shape,
                      Args... args) {
    return function(Pattern::from_stored(crow, col, shape), args...);
  }

  template <auto function>
  static constexpr auto kEntry = &entry<function>;

 private:
  Op<Result(const at::Tensor&, const at::Tensor&, c10::SymIntArrayRef, Args...)> op_;
};

inline bool is_plain(const Pattern& pattern) {
  return is_plain(pattern.stored_crow()) && is_plain(pattern.stored_col());
}

// Not save_for_backward: a hook that offloads saved tensors would part them from their cache.
inline void save_pattern(AutogradContext* ctx, const Pattern& pattern) {
  ctx->saved_data["crow"] = pattern.stored_crow();
  ctx->saved_data["col"] = pattern.stored_col();
  ctx->saved_data["shape"] = pattern.sym_shape();
}

inline Pattern saved_pattern(AutogradContext* ctx) {
  return Pattern::from_stored(ctx->saved_data["crow"].toTensor(), ctx->saved_data["col"].toTensor(),
                              ctx->saved_data["shape"].toSymIntVector());
}

}  // namespace sparseloom
