// The models that `init` chooses among for a log.
#pragma once

#include <set>

#include "training/data/encoding.h"

namespace sparseloom::training {

/// The names of a log's features.
struct LogParts {
  std::string item;
  std::vector<std::string> item_attributes;
  std::vector<std::string> user_attributes;
  std::set<std::string> taken = {"history"};

  /// One that no feature or layer has.
  std::string fresh_name(std::string name) {
    while (!taken.insert(name).second) {
      name += '_';
    }
    return name;
  }
};

/// Adds the layers, the loss and the settings of training, and sizes the tables.
void choose_log_model(Json& config, const Encoding& encoding, LogParts& parts);

}  // namespace sparseloom::training
