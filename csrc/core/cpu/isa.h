// Files in cpu/ are compiled once for each instruction set. All their code but the `run_cpu`
// specialisations belongs in `namespace CPU_CAPABILITY`, or the linker could hand AVX code to the
// baseline. For the same reason they have no static initialisers.
#pragma once

#include "csrc/core/kernel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

constexpr Isa kIsa = Isa::CPU_CAPABILITY;

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
