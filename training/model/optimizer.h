#pragma once

#include <sparseloom/embedding.h>

#include "training/config/node.h"

namespace sparseloom::training {

/// From a name, or from `{"type": name, ...}` with that optimizer's arguments. Adam if absent.
optim::Optimizer read_optimizer(const Node& config);

/// The name that a node gives, as a text or as its "type".
Node type_of(const Node& config);
/// The node if it is an object, and otherwise an absent one.
Node options_of(const Node& config);

/// The bytes of state that the optimizer keeps for a table.
double slot_bytes(const optim::Optimizer& optimizer, int64_t rows, int64_t dim);
/// What training takes for a number in a layer: itself, a copy, a gradient and the optimizer's
/// state.
double bytes_per_parameter(const optim::Optimizer& optimizer);
/// Whether a name in an embedding's state is that of an optimizer's slot.
bool is_slot(const std::string& name);

}  // namespace sparseloom::training
