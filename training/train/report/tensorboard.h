// TensorBoard's event files: framed protocol buffers, of which scalars need five fields.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace sparseloom::training {

/// The record that opens a file. Times are seconds since 1970.
std::string version_event(double wall_time);
std::string scalar_event(double wall_time, int64_t step, std::string_view tag, float value);

}  // namespace sparseloom::training
