#pragma once

#include "training/data/encoding.h"

namespace sparseloom::training {

/// Reads the files of a log, and fills in the encoding. Its rows stay in a nameless file in
/// `folder`.
void learn_log(Encoding& encoding, const std::filesystem::path& folder);

}  // namespace sparseloom::training
