// Attention for transformers, and the patterns that say which token sees which.
#pragma once

#include <sparseloom/detail/macros.h>
#include <sparseloom/pattern.h>

#include <optional>

namespace SPARSELOOM_API sparseloom {

/// A square pattern, or a batch, in which each row sees one range of columns. It takes memory only
/// for its rows, so it can cut another pattern down however many entries it stands for.
class Band {
 public:
  /// `ranges` is int64 `[B?, n, 2]`: each row's first column, and the one after its last.
  explicit Band(at::Tensor ranges);

  /// Token `i` sees those from `i - left` to `i + right`.
  static Band window(const c10::SymInt& n, const c10::SymInt& left, const c10::SymInt& right = 0,
                     at::Device device = at::kCPU);
  static Band causal(const c10::SymInt& n, at::Device device = at::kCPU);
  /// A token sees its own document. `lengths` is `[B?, documents]`, and may be padded with zeros.
  static Band documents(const at::Tensor& lengths);

  const at::Tensor& ranges() const { return ranges_; }
  Shape sym_shape() const;
  Pattern pattern() const;

 private:
  at::Tensor ranges_;
};

/// From `[M, N]`, `[B, M, N]` or `[B, 1, M, N]`: where a boolean mask is true, or an additive one
/// 0. Any other value of an additive mask must be -100 or below.
Pattern pattern_of_mask(const at::Tensor& mask);

// One pattern broadcasts against a batch.
Pattern operator|(const Pattern& a, const Pattern& b);
Pattern operator&(const Pattern& a, const Pattern& b);
Pattern operator&(const Pattern& a, const Band& b);
Band operator&(const Band& a, const Band& b);

/// Torch's function of this name, on `[batch, heads, length, dim]`, with a pattern for its mask.
at::Tensor scaled_dot_product_attention(const at::Tensor& query, const at::Tensor& key,
                                        const at::Tensor& value, const Pattern& pattern,
                                        double dropout_p = 0,
                                        std::optional<double> scale = std::nullopt,
                                        bool enable_gqa = false);

}  // namespace SPARSELOOM_API sparseloom
