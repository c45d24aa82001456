// What a config's list of layers says without being built.
#pragma once

#include <set>

#include "training/config/node.h"

namespace sparseloom::training {

/// `output` with every feature and layer that it depends on.
inline std::set<std::string> sources_of(const std::string& output, const Node& model) {
  const std::vector<Node> layers = model.elements();
  std::set<std::string> sources = {output};
  for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
    if (sources.contains((*layer)["name"].text())) {
      const Node::Names inputs = (*layer)["inputs"].texts();
      sources.insert(inputs.begin(), inputs.end());
    }
  }
  return sources;
}

}  // namespace sparseloom::training
