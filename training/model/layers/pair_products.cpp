// A GPU takes the composed twin. On a CPU, so many tiny products are slow in a BLAS, which would
// also need the inputs stacked and would make each pair twice. Threads take examples, eight
// at a time, with a lane of a vector for each. So no sum crosses lanes.
#include "training/model/layers/pair_products.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>

#ifdef __x86_64__
#define SPARSELOOM_FOR_EACH_ISA [[gnu::target_clones("default", "arch=x86-64-v3")]]
#else
#define SPARSELOOM_FOR_EACH_ISA
#endif

namespace sparseloom::training {
namespace {

constexpr int64_t kLanes = 8;
constexpr int64_t kGrainExamples = 64;
constexpr int64_t kTile = 8;  // sums that are kept in registers
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(alignof(float))));

/// One vector of each example.
struct Field {
  float* values;  // [examples, width], with rows `stride` apart
  int64_t stride;
};

/// The product of field `i` with field `j < i` is column `pairs_among(i) + j`.
constexpr int64_t pairs_among(int64_t fields) { return fields * (fields - 1) / 2; }

/// The tensors are contiguous.
std::vector<Field> fields_of(at::TensorList tensors) {
  std::vector<Field> fields;
  for (const at::Tensor& tensor : tensors) {
    const int64_t stride = c10::multiply_integers(tensor.sizes().slice(1));
    for (int64_t start = 0; start < stride; start += tensor.size(-1)) {
      fields.push_back({tensor.data_ptr<float>() + start, stride});
    }
  }
  return fields;
}

[[gnu::always_inline]] inline void transpose_square(const float* from, int64_t from_stride,
                                                    float* to, int64_t to_stride) {
  Lanes a[kLanes], b[kLanes];
#pragma GCC unroll 8
  for (int i = 0; i < kLanes; ++i) {
    a[i] = *reinterpret_cast<const Lanes*>(from + i * from_stride);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 2) {
    b[i] = __builtin_shufflevector(a[i], a[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    b[i + 1] = __builtin_shufflevector(a[i], a[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
#pragma GCC unroll 4
  for (const int i : {0, 1, 4, 5}) {
    a[i + i % 2] = __builtin_shufflevector(b[i], b[i + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    a[i + i % 2 + 1] = __builtin_shufflevector(b[i], b[i + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    *reinterpret_cast<Lanes*>(to + i * to_stride) =
        __builtin_shufflevector(a[i], a[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
    *reinterpret_cast<Lanes*>(to + (i + 4) * to_stride) =
        __builtin_shufflevector(a[i], a[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

/// Columns of up to eight examples, as one vector for each column.
class Columns {
 public:
  explicit Columns(int64_t count) : numbers_((count + kTile) * kLanes) {}

  Lanes* at(int64_t column) { return reinterpret_cast<Lanes*>(&numbers_[column * kLanes]); }

  /// Moves `width` columns, which start at `column` here, from or to the examples from `first`.
  template <bool reads>
  [[gnu::always_inline]] void move(int64_t column, int64_t width, Field field, int64_t first,
                                   int64_t examples) {
    float* rows = field.values + first * field.stride;
    float* own = &numbers_[column * kLanes];
    int64_t k = 0;
    for (; examples == kLanes && k + kLanes <= width; k += kLanes) {
      reads ? transpose_square(rows + k, field.stride, own + k * kLanes, kLanes)
            : transpose_square(own + k * kLanes, kLanes, rows + k, field.stride);
    }
    for (; k < width; ++k) {
      for (int64_t lane = 0; lane < examples; ++lane) {
        float& theirs = rows[lane * field.stride + k];
        reads ? own[k * kLanes + lane] = theirs : theirs = own[k * kLanes + lane];
      }
    }
  }

 private:
  std::vector<float> numbers_;
};

/// No processor follows so many streams, so the next examples are requested a field at a time.
[[gnu::always_inline]] inline void request_next(Field field, int64_t first, int64_t width) {
  constexpr int64_t kPerLine = 16;
  for (int64_t example = first + kLanes; example < first + 2 * kLanes; ++example) {
    for (int64_t k = 0; k < width; k += kPerLine) {
      __builtin_prefetch(field.values + example * field.stride + k, /*rw=*/0, /*locality=*/2);
    }
  }
}

/// The lower triangle of `x x^T`, where `x` has an example's fields as its rows.
SPARSELOOM_FOR_EACH_ISA
void multiply_pairs(std::span<const Field> fields, int64_t width, Field out, int64_t first,
                    int64_t last) {
  const int64_t count = std::ssize(fields);
  Columns x((count + kTile) * width), products(pairs_among(count));
  for (; first < last; first += kLanes) {
    const int64_t examples = std::min(kLanes, last - first);
    for (int64_t i = 0; i < count; ++i) {
      x.move</*reads=*/true>(i * width, width, fields[i], first, examples);
      request_next(fields[i], first, width);
      request_next({out.values + pairs_among(i), out.stride}, first, i);
      // What a tile writes past field `i` is overwritten by the next field.
      for (int64_t j = 0; j < i; j += kTile) {
        Lanes sums[kTile] = {};
        for (int64_t k = 0; k < width; ++k) {
#pragma GCC unroll 8
          for (int64_t t = 0; t < kTile; ++t) {
            sums[t] += *x.at(i * width + k) * *x.at((j + t) * width + k);
          }
        }
#pragma GCC unroll 8
        for (int64_t t = 0; t < kTile; ++t) {
          *products.at(pairs_among(i) + j + t) = sums[t];
        }
      }
    }
    products.move</*reads=*/false>(0, pairs_among(count), out, first, examples);
  }
}

/// `g x`, where `g` is symmetric and holds the pairs' gradients.
SPARSELOOM_FOR_EACH_ISA
void spread_gradients(std::span<const Field> fields, int64_t width, Field of_pairs,
                      std::span<const Field> gradients, int64_t first, int64_t last) {
  const int64_t count = std::ssize(fields);
  Columns x(count * width), g(pairs_among(count)), result(width);
  for (; first < last; first += kLanes) {
    const int64_t examples = std::min(kLanes, last - first);
    g.move</*reads=*/true>(0, pairs_among(count), of_pairs, first, examples);
    for (int64_t i = 0; i < count; ++i) {
      x.move</*reads=*/true>(i * width, width, fields[i], first, examples);
    }
    for (int64_t i = 0; i < count; ++i) {
      request_next(fields[i], first, width);
      request_next(gradients[i], first, width);
      request_next({of_pairs.values + pairs_among(i), of_pairs.stride}, first, i);
      for (int64_t k = 0; k < width; k += kTile) {
        Lanes sums[kTile] = {};
        for (int64_t j = 0; j < count; ++j) {
          if (j != i) {
            const Lanes factor = *g.at(pairs_among(std::max(i, j)) + std::min(i, j));
#pragma GCC unroll 8
            for (int64_t t = 0; t < kTile; ++t) {
              sums[t] += factor * x.at(j * width + k)[t];
            }
          }
        }
#pragma GCC unroll 8
        for (int64_t t = 0; t < kTile; ++t) {
          *result.at(k + t) = sums[t];
        }
      }
      result.move</*reads=*/false>(0, width, gradients[i], first, examples);
    }
  }
}

struct PairProductsFunction : torch::autograd::Function<PairProductsFunction> {
  using Tensors = torch::autograd::variable_list;

  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList inputs,
                            int64_t kept) {
    const std::vector<Field> fields = fields_of(inputs);
    at::Tensor out =
        at::empty({inputs[0].size(0), kept + pairs_among(std::ssize(fields))}, inputs[0].options());
    if (kept > 0) {
      out.slice(1, 0, kept).copy_(inputs[0].flatten(1));
    }
    const Field pairs{out.data_ptr<float>() + kept, out.size(1)};
    at::parallel_for(0, out.size(0), kGrainExamples, [&](int64_t first, int64_t last) {
      multiply_pairs(fields, inputs[0].size(-1), pairs, first, last);
    });
    context->save_for_backward(inputs.vec());
    context->saved_data["kept"] = kept;
    return out;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& upstream) {
    const Tensors inputs = context->get_saved_variables();
    const int64_t kept = context->saved_data["kept"].toInt();
    const at::Tensor of_out = upstream[0].contiguous();
    Tensors gradients;
    for (const at::Tensor& input : inputs) {
      gradients.push_back(at::empty_like(input));
    }
    const std::vector<Field> fields = fields_of(inputs);
    const std::vector<Field> targets = fields_of(gradients);
    const Field of_pairs{of_out.data_ptr<float>() + kept, of_out.size(1)};
    at::parallel_for(0, of_out.size(0), kGrainExamples, [&](int64_t first, int64_t last) {
      spread_gradients(fields, inputs[0].size(-1), of_pairs, targets, first, last);
    });
    if (kept > 0) {
      gradients[0].flatten(1).add_(of_out.slice(1, 0, kept));
    }
    gradients.emplace_back();
    return gradients;
  }
};

at::Tensor pair_products_composed(at::TensorList inputs, bool keep_first) {
  std::vector<at::Tensor> flat;
  for (const at::Tensor& input : inputs) {
    flat.push_back(input.flatten(1));
  }
  const at::Tensor x = at::cat(flat, 1).unflatten(1, {-1, inputs[0].size(-1)});
  const at::Tensor places =
      at::tril_indices(x.size(1), x.size(1), -1, x.options().dtype(at::kLong));
  const at::Tensor pairs =
      x.bmm(x.transpose(1, 2)).flatten(1).index_select(1, places[0] * x.size(1) + places[1]);
  return keep_first ? at::cat({flat[0], pairs}, 1) : pairs;
}

}  // namespace

at::Tensor pair_products(at::TensorList inputs, bool keep_first) {
  if (!inputs[0].is_cpu() || inputs[0].size(0) == 0) {
    return pair_products_composed(inputs, keep_first);
  }
  std::vector<at::Tensor> contiguous;
  for (const at::Tensor& input : inputs) {
    contiguous.push_back(input.contiguous());
  }
  return PairProductsFunction::apply(at::TensorList(contiguous),
                                     keep_first ? inputs[0].flatten(1).size(1) : 0);
}

}  // namespace sparseloom::training
