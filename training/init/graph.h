// What `init --edges` learns about a graph, and the models that it gives to one.
#pragma once

#include "training/data/dataset.h"
#include "training/data/spec.h"
#include "training/init/profile.h"
#include "training/init/recipe.h"

namespace sparseloom::training {

bool is_named_as_nodes(std::string_view column);

/// The column whose values the edges name, or empty if they name rows by their numbers. It is none
/// of the `features`.
std::string find_node_column(const std::string& file, const Profile& profile,
                             const std::set<std::string>& features, const EdgeFormat& format);

/// Replaces the model of a config for the nodes alone by one that uses its graph.
void use_graph(Json& config, const Dataset& rows, const LabelRole& label, Recipe& recipe);

}  // namespace sparseloom::training
