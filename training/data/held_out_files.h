// A row that is trained on cannot say how the model does on new ones.
#pragma once

#include "training/data/spec.h"

namespace sparseloom::training {

/// Refuses training files among which there is one that is held out, or is called so.
void check_held_out_files(const DataSpec& spec);

}  // namespace sparseloom::training
