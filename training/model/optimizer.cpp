#include "training/model/optimizer.h"

namespace sparseloom::training {
namespace {

optim::Value read_like(const optim::Value& fallback, const Node& config) {
  if (std::holds_alternative<bool>(fallback)) {
    return config.boolean();
  }
  if (!std::holds_alternative<optim::Interval>(fallback) || !config.is_list()) {
    return config.number();
  }
  const std::vector<Node> bounds = config.elements();
  if (bounds.size() != 2) {
    config.fail("must be a number or [low, high], but has ", bounds.size(), " elements");
  }
  return optim::Interval(bounds[0].number(), bounds[1].number());
}

std::vector<optim::Slot> slots_of(const optim::Optimizer& optimizer) {
  return std::visit(
      [](const auto& chosen) {
        const auto slots = chosen.slots();
        return std::vector<optim::Slot>(slots.begin(), slots.end());
      },
      optimizer);
}

}  // namespace

Node type_of(const Node& config) { return config.is_object() ? config["type"].required() : config; }

Node options_of(const Node& config) { return config.is_object() ? config : Node(); }

optim::Optimizer read_optimizer(const Node& config) {
  const std::string type = type_of(config).choice_or("adam", optim::names());
  const Node options = options_of(config);
  Node::Names keys = {"type"};
  optim::Arguments arguments;
  for (const auto& [key, fallback] : optim::arguments_of(optim::make(type))) {
    keys.push_back(key);
    if (!options[key]) {
      continue;
    }
    arguments.emplace_back(key, read_like(fallback, options[key]));
    // One argument at a time, so that a mistake is laid to its own key.
    try {
      optim::make(type, arguments);
    } catch (const c10::Error& error) {
      options[key].fail(error.what_without_backtrace());
    }
  }
  options.allow_keys(keys);
  return optim::make(type, arguments);
}

double slot_bytes(const optim::Optimizer& optimizer, int64_t rows, int64_t dim) {
  const bool is_rowwise = std::visit(
      []<typename Chosen>(const Chosen&) { return optim::kIsRowwise<Chosen>; }, optimizer);
  return static_cast<double>(rows) * (is_rowwise ? 1 : dim) * slots_of(optimizer).size() *
         sizeof(float);
}

double bytes_per_parameter(const optim::Optimizer& optimizer) {
  constexpr int64_t kUsualWidth = 256;
  return 3 * sizeof(float) + slot_bytes(optimizer, 1, kUsualWidth) / kUsualWidth;
}

bool is_slot(const std::string& name) {
  for (const std::string& type : optim::names()) {
    for (const optim::Slot& slot : slots_of(optim::make(type))) {
      if (name.ends_with(concat('.', slot.name))) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace sparseloom::training
