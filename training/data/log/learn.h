#pragma once

#include "training/data/encoding.h"

namespace sparseloom::training {

/// Reads the files of a log, and fills in the encoding. Its rows stay in a nameless file in
/// `folder`. Those of a `former` log come before them.
void learn_log(Encoding& encoding, const Encoding* former, const std::filesystem::path& folder);

}  // namespace sparseloom::training
