// From a `Dtype` to a C++ type. The devices differ only in their 16-bit floats.
#pragma once

#include <stdexcept>

#include "csrc/core/kernel.h"

namespace sparseloom {

/// Calls `body`, a lambda of the form `[&]<typename T>() {...}`, with the type of `dtype`.
template <typename BFloat16, typename Half>
struct DispatchFloating {
  template <typename Body>
  void operator()(Dtype dtype, const Body& body) const {
    switch (dtype) {
      case Dtype::Float32:
        return body.template operator()<float>();
      case Dtype::Float64:
        return body.template operator()<double>();
      case Dtype::BFloat16:
        return body.template operator()<BFloat16>();
      case Dtype::Float16:
        return body.template operator()<Half>();
      default:
        throw std::invalid_argument("sparseloom: this kernel needs a floating dtype");
    }
  }
};

/// The same, with the integers too.
template <typename BFloat16, typename Half>
struct DispatchAll {
  template <typename Body>
  void operator()(Dtype dtype, const Body& body) const {
    switch (dtype) {
      case Dtype::UInt8:
        return body.template operator()<uint8_t>();
      case Dtype::Int8:
        return body.template operator()<int8_t>();
      case Dtype::Int16:
        return body.template operator()<int16_t>();
      case Dtype::Int32:
        return body.template operator()<int32_t>();
      case Dtype::Int64:
        return body.template operator()<int64_t>();
      default:
        return DispatchFloating<BFloat16, Half>()(dtype, body);
    }
  }
};

/// For kernels that see only math types. A 16-bit dtype gives float.
template <typename Body>
void dispatch_math(Dtype dtype, const Body& body) {
  if (dtype == Dtype::Float64) {
    body.template operator()<double>();
  } else {
    body.template operator()<float>();
  }
}

}  // namespace sparseloom
