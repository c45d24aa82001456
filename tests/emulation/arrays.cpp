#include "arrays.h"

#include <random>

#include "csrc/core/cuda/dtype.cuh"

namespace sparseloom::testing {
namespace {

std::mt19937_64& generator() {
  static std::mt19937_64 generator;  // NOLINT(bugprone-random-generator-seed)
  static const ::testing::TestInfo* seeded_for = nullptr;
  const auto* test = ::testing::UnitTest::GetInstance()->current_test_info();
  if (std::exchange(seeded_for, test) != test) {
    generator.seed(std::hash<std::string_view>()(test->name()));
  }
  return generator;
}

size_t element_size(Dtype dtype) {
  size_t size = 0;
  cuda::dispatch_all(dtype, [&]<typename T>() { size = sizeof(T); });
  return size;
}

double tolerance(Dtype dtype) {
  switch (dtype) {
    case Dtype::Float32:
      return 1e-5;
    case Dtype::Float64:
      return 1e-13;
    case Dtype::BFloat16:
      return 1.0 / 64;
    case Dtype::Float16:
      return 1.0 / 512;
    default:
      return 0;
  }
}

}  // namespace

Dtype math_dtype(Dtype dtype) {
  return dtype == Dtype::BFloat16 || dtype == Dtype::Float16 ? Dtype::Float32 : dtype;
}

Array::Array(Dtype dtype, int64_t size, bool misaligned)
    : dtype_(dtype),
      size_(size),
      offset_(misaligned ? element_size(dtype) : 0),
      bytes_(offset_ + size * element_size(dtype), std::byte{0x7b}) {}

Array Array::random(Dtype dtype, int64_t size, bool misaligned) {
  Array array(dtype, size, misaligned);
  std::mt19937_64& bits = generator();
  cuda::dispatch_all(dtype, [&]<typename T>() {
    for (int64_t i = 0; i < size; ++i) {
      const auto number = static_cast<int64_t>(bits());
      if constexpr (std::is_integral_v<T>) {
        array.as<T>()[i] = static_cast<T>(number);
      } else {
        array.as<T>()[i] = static_cast<T>(static_cast<cuda::Math<T>>(number * 0x1p-63));
      }
    }
  });
  return array;
}

Array Array::of_indices(Dtype dtype, const Integers& indices) {
  Array array(dtype, std::ssize(indices));
  for (int64_t i = 0; i < array.size(); ++i) {
    array.mutable_indices().set(i, indices[i]);
  }
  return array;
}

long double Array::operator[](int64_t i) const {
  long double value = 0;
  cuda::dispatch_all(dtype_, [&]<typename T>() {
    value = static_cast<cuda::Math<T>>(static_cast<const T*>(data())[i]);
  });
  return value;
}

void Array::set(int64_t i, long double value) {
  cuda::dispatch_all(dtype_, [&]<typename T>() {
    as<T>()[i] = static_cast<T>(static_cast<cuda::Math<T>>(value));
  });
}

void Array::swap_contents(Array& other) {
  const std::vector<std::byte> own = bytes_;
  std::ranges::copy(other.bytes_, bytes_.begin());
  std::ranges::copy(own, other.bytes_.begin());
}

::testing::AssertionResult are_close(const Array& actual, const Array& expected, double magnitude) {
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure() << "the sizes differ";
  }
  // float16 has no precision left near zero.
  const double floor = expected.dtype() == Dtype::Float16 ? 0x1p-23 : 0;
  for (int64_t i = 0; i < expected.size(); ++i) {
    const long double got = actual[i];
    const long double wanted = expected[i];
    const long double allowed =
        tolerance(expected.dtype()) * (std::abs(wanted) + magnitude) + floor;
    const bool matches = std::isfinite(wanted)
                             ? std::abs(got - wanted) <= allowed
                             : got == wanted || (std::isnan(got) && std::isnan(wanted));
    if (!matches) {
      return ::testing::AssertionFailure()
             << "element " << i << " of dtype " << static_cast<int>(expected.dtype()) << " is "
             << got << ", not " << wanted;
    }
  }
  return ::testing::AssertionSuccess();
}

int64_t random_below(int64_t limit) { return static_cast<int64_t>(generator()() % limit); }

}  // namespace sparseloom::testing
