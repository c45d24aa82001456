#include "csrc/embedding/table/initializer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <sparseloom/detail/random.h>

#include <numbers>

#include "csrc/core/parallel.h"

namespace sparseloom {
namespace {

using Kind = Initializer::Kind;

/// The standard normal distribution within `cut` of zero. The inverse of its distribution function
/// is smooth, so interpolating that errs by less than 1e-4, at a fraction of a logarithm's cost.
class TruncatedNormal {
 public:
  explicit TruncatedNormal(double cut) {
    const double mass = std::erf(cut / std::numbers::sqrt2);
    double x = -cut;
    for (int i = 0; i <= kPieces; ++i) {
      const double target = mass * (2.0 * i / kPieces - 1);
      for (int newton_step = 0; newton_step < 3; ++newton_step) {
        const double slope = std::sqrt(2 / std::numbers::pi) * std::exp(-x * x / 2);
        x -= (std::erf(x / std::numbers::sqrt2) - target) / slope;
      }
      quantiles_[i] = static_cast<float>(x);
    }
  }

  /// Reads the lower 44 bits.
  float operator()(uint64_t bits) const {
    const float* piece = &quantiles_[(bits >> 32) % kPieces];
    return piece[0] + (piece[1] - piece[0]) * uniform_float(bits);
  }

 private:
  static constexpr int kPieces = 4096;
  std::array<float, kPieces + 1> quantiles_{};
};

/// The middle is interpolated, and the tails are drawn by Marsaglia's rejection method.
class Normal {
 public:
  float operator()(uint64_t bits) const {
    if (C10_LIKELY(bits >> (64 - kChoiceBits) >= tail_choices_)) {
      return middle_(bits);
    }
    for (uint64_t attempt = 0;; ++attempt) {
      const uint64_t more = random_bits(bits, attempt);
      const float excess = -std::log(uniform_float(more >> 32)) / kCut;
      if (excess * excess < -2 * std::log(uniform_float(more))) {
        return bits % 2 == 0 ? kCut + excess : -kCut - excess;
      }
    }
  }

 private:
  static constexpr float kCut = 2.5;
  static constexpr int kChoiceBits = 20;

  TruncatedNormal middle_{kCut};
  uint64_t tail_choices_ = std::lround(std::erfc(kCut / std::numbers::sqrt2) * (1 << kChoiceBits));
};

template <typename Draw>
at::Tensor draw_rows(const TableConfig& config, uint64_t seed, const at::Tensor& ids,
                     const Draw& draw) {
  const int64_t dim = config.dim;
  const auto mean = static_cast<float>(config.initializer.mean);
  const auto scale = static_cast<float>(config.initializer.scale.value_or(1 / std::sqrt(dim)));
  at::Tensor rows = at::empty({ids.numel(), dim}, at::kFloat);
  float* out = rows.mutable_data_ptr<float>();
  const int64_t* id = ids.const_data_ptr<int64_t>();
  parallel_for(ids.numel(), dim, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const uint64_t key = random_bits(seed, id[row]);
      for (int64_t column = 0; column < dim; ++column) {
        out[row * dim + column] = mean + scale * draw(random_bits(key, column));
      }
    }
  });
  return rows;
}

}  // namespace

Kind Initializer::kind_named(std::string_view name) {
  constexpr std::array kNames{"truncated_normal", "normal", "uniform", "constant"};
  const auto* found = std::ranges::find(kNames, name);
  TORCH_CHECK(found != kNames.end(), "an initializer must be one of ", c10::Join(", ", kNames),
              ", but is \"", name, "\"");
  return static_cast<Kind>(found - kNames.begin());
}

at::Tensor initial_rows(const TableConfig& config, uint64_t seed, const at::Tensor& ids) {
  switch (config.initializer.kind) {
    case Kind::TruncatedNormal: {
      static const TruncatedNormal truncated_normal(/*cut=*/2);
      return draw_rows(config, seed, ids, truncated_normal);
    }
    case Kind::Normal: {
      static const Normal normal;
      return draw_rows(config, seed, ids, normal);
    }
    case Kind::Uniform:
      return draw_rows(config, seed, ids,
                       [](uint64_t bits) { return 2 * uniform_float(bits) - 1; });
    case Kind::Constant:
      break;
  }
  return at::full({ids.numel(), config.dim}, config.initializer.mean, at::kDouble);
}

}  // namespace sparseloom
