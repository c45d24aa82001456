#pragma once

#include <ATen/Context.h>
#include <sparseloom/detail/random.h>

#include <mutex>

namespace sparseloom::training {

enum class Draw : uint64_t { kInitialValues, kInputs, kLayers };

/// Seeds torch's generator from a counter, so that no state of it need be kept to resume a run.
inline void seed_generator(at::Device device, uint64_t seed, Draw draw, uint64_t step = 0) {
  const auto splitmix = [](uint64_t x) { return random_bits(x, 0); };
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(
      splitmix(splitmix(splitmix(seed) + static_cast<uint64_t>(draw)) + step));
}

}  // namespace sparseloom::training
