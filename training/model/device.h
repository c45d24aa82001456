#pragma once

#include <c10/core/Device.h>

#include <string>

namespace sparseloom::training {

/// The GPUs that this build can use.
int64_t gpu_count();
/// From "auto", "cpu", "cuda" or "cuda:N". Errors start with `origin`. Without a number, a GPU is
/// the one of `local_rank`.
c10::Device choose_device(const std::string& name, const std::string& origin,
                          int64_t local_rank = 0);

}  // namespace sparseloom::training
