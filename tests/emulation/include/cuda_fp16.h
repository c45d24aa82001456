// Stands in for CUDA's header. There is no arithmetic, since kernels compute in float.
#pragma once

struct __half {
  __half() = default;
  explicit __half(float number) : value(static_cast<_Float16>(number)) {}
  explicit operator float() const { return static_cast<float>(value); }

  _Float16 value;
};
