#pragma once

#include "training/model/model.h"

namespace sparseloom::training {

/// For each table with `"pretrained"`, overwrites the rows whose ids are in that file.
void load_pretrained(const Node& config, const Encoder& encoder, Model& model);

}  // namespace sparseloom::training
