#pragma once

#include "training/model/model.h"

namespace sparseloom::training {

/// For each table with `"pretrained"`, overwrites the rows whose ids are in that file. The file has
/// the columns that `export` writes: "id", then a list "vector" or "vector_0", "vector_1" and so
/// on.
void load_pretrained(const Node& config, const Encoder& encoder, Model& model);

}  // namespace sparseloom::training
