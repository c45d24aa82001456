// The C++ interface as ops on plain tensors, which is how Python reaches it and how torch.compile
// traces it. A pattern is passed as `crow, col, shape`, and a matrix adds its `values`.
#pragma once

#include <sparseloom/ops.h>

#include "csrc/sparse/pattern_op.h"

namespace sparseloom::python {

using at::Tensor;
using SymSizes = c10::SymIntArrayRef;
using MaybeTensor = std::optional<Tensor>;
using PatternParts = std::tuple<Tensor, Tensor>;
using Parts = std::tuple<Tensor, Tensor, Tensor>;

inline PatternParts parts_of(const Pattern& pattern) {
  return {pattern.stored_crow(), pattern.stored_col()};
}

inline Parts parts_of(const CSR& a) {
  return {a.pattern().stored_crow(), a.pattern().stored_col(), a.values()};
}

/// Defines `body`, which takes a pattern first, as the op `name`.
template <auto body>
void define_on_pattern(torch::Library& library, const char* name, const std::string& rest) {
  define_composite_op(library, name, (SPARSELOOM_PATTERN_SCHEMA + rest).c_str(),
                      PatternOp<std::remove_pointer_t<decltype(body)>>::template kEntry<body>);
}

template <auto body, typename = decltype(body)>
struct OnMatrix;

template <auto body, typename Result, typename... Args>
struct OnMatrix<body, Result (*)(const CSR&, Args...)> {
  static Result call(const Pattern& pattern, const Tensor& values, Args... args) {
    return body(CSR(pattern, values), args...);
  }
};

/// Defines `body`, which takes a matrix first, as the op `name`.
template <auto body>
void define_on_matrix(torch::Library& library, const char* name, const std::string& rest) {
  define_on_pattern<&OnMatrix<body>::call>(library, name, ", Tensor values" + rest);
}

inline Pattern with_order(const Pattern& pattern, const MaybeTensor& edge_order) {
  return Pattern::from_stored(pattern.stored_crow(), pattern.stored_col(), pattern.sym_shape(),
                              edge_order.value_or(Tensor()));
}

template <typename Choice>
Choice choice_of(const Subject& subject, std::string_view given,
                 std::initializer_list<std::string_view> names) {
  const auto* found = std::ranges::find(names, given);
  TORCH_CHECK_VALUE(found != names.end(), subject, " must be \"", c10::Join("\" or \"", names),
                    "\", but is \"", given, "\"");
  return static_cast<Choice>(found - names.begin());
}

inline Reduce reduce_of(std::string_view op, std::string_view name) {
  return choice_of<Reduce>({op, "reduce"}, name, {"sum", "mean", "max", "min"});
}

}  // namespace sparseloom::python
