#pragma once

#include <ATen/Context.h>

#include <mutex>

namespace sparseloom::training {

enum class Draw : uint64_t { kInitialValues, kInputs, kLayers };

/// Seeds torch's generator from a counter, so that no state of it need be kept to resume a run.
inline void seed_generator(at::Device device, uint64_t seed, Draw draw, uint64_t step = 0) {
  const auto splitmix = [](uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  };
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(
      splitmix(splitmix(splitmix(seed) + static_cast<uint64_t>(draw)) + step));
}

}  // namespace sparseloom::training
