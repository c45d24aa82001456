#pragma once

#include <cstdint>
#include <string_view>

namespace sparseloom::training {

/// The Castagnoli checksum of `bytes`, going on from the checksum of what came `before` them.
uint32_t crc32c(std::string_view bytes, uint32_t before = 0);

}  // namespace sparseloom::training
