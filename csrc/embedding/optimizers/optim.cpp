#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>
#include <sparseloom/optim.h>

#include <algorithm>

namespace sparseloom::optim {
namespace {

template <typename... Optimizers>
std::vector<Optimizer> defaults_of(std::type_identity<std::variant<Optimizers...>> /*list*/) {
  return {Optimizers{}...};
}

std::vector<Optimizer> defaults() { return defaults_of(std::type_identity<Optimizer>{}); }

/// Calls `visitor(name, member)` for each argument, with a Domain after those that are numbers.
template <typename Visitor>
void visit_arguments(Optimizer& optimizer, Visitor visitor) {
  std::visit(
      [&](auto& chosen) {
        visitor("learning_rate", chosen.learning_rate, Domain::NotNegative);
        chosen.visit(visitor);
        chosen.common.visit(visitor);
      },
      optimizer);
}

/// What `value` must be, or null if it is.
const char* unmet_requirement(double value, Domain domain) {
  switch (domain) {
    case Domain::Any:
      return std::isnan(value) ? "a number" : nullptr;
    case Domain::NotNegative:
      return value >= 0 && std::isfinite(value) ? nullptr : "finite and at least 0";
    case Domain::NotPositive:
      return value <= 0 && std::isfinite(value) ? nullptr : "finite and at most 0";
    case Domain::Positive:
      return value > 0 && std::isfinite(value) ? nullptr : "finite and above 0";
    case Domain::BelowOne:
      return value >= 0 && value < 1 ? nullptr : "in the range [0, 1)";
    case Domain::UpToOne:
      return value >= 0 && value <= 1 ? nullptr : "in the range [0, 1]";
  }
  return nullptr;
}

template <typename T>
void assign(std::string_view optimizer, std::string_view key, T& member, const Value& value) {
  if (std::is_same_v<T, Interval> && std::holds_alternative<double>(value)) {
    member = static_cast<T>(std::get<double>(value));
    return;
  }
  const char* kind = std::is_same_v<T, bool>     ? "true or false"
                     : std::is_same_v<T, double> ? "a number"
                                                 : "a number or a pair of numbers";
  TORCH_CHECK(std::holds_alternative<T>(value), optimizer, ": ", key, " must be ", kind);
  member = std::get<T>(value);
}

}  // namespace

std::vector<std::string> names() {
  std::vector<std::string> result;
  for (const Optimizer& optimizer : defaults()) {
    result.emplace_back(name_of(optimizer));
  }
  return result;
}

Optimizer make(std::string_view name, const Arguments& arguments) {
  const std::vector<Optimizer> all = defaults();
  const auto found = std::ranges::find(all, name, name_of);
  TORCH_CHECK(found != all.end(), "an optimizer must be one of ", c10::Join(", ", names()),
              ", but is \"", name, "\"");
  Optimizer optimizer = *found;
  for (const auto& argument : arguments) {
    std::vector<std::string> keys;
    visit_arguments(optimizer, [&](const char* key, auto& member, auto... /*domain*/) {
      keys.emplace_back(key);
      if (argument.first == key) {
        assign(name, key, member, argument.second);
      }
    });
    TORCH_CHECK(std::ranges::count(keys, argument.first) > 0, name, " has no argument \"",
                argument.first, "\"; it takes ", c10::Join(", ", keys));
  }
  check(optimizer);
  return optimizer;
}

Arguments arguments_of(const Optimizer& optimizer) {
  Arguments arguments;
  Optimizer copy = optimizer;
  visit_arguments(copy, [&](const char* key, auto& member, auto... /*domain*/) {
    arguments.emplace_back(key, member);
  });
  return arguments;
}

std::string_view name_of(const Optimizer& optimizer) {
  return std::visit([](const auto& chosen) { return chosen.kName; }, optimizer);
}

double learning_rate_of(const Optimizer& optimizer) {
  return std::visit([](const auto& chosen) { return chosen.learning_rate; }, optimizer);
}

void check(const Optimizer& optimizer) {
  const std::string_view name = name_of(optimizer);
  Optimizer copy = optimizer;
  visit_arguments(copy, [&]<typename T>(const char* key, T& member, auto... domain) {
    if constexpr (std::is_same_v<T, double>) {
      const char* requirement = unmet_requirement(member, domain...);
      TORCH_CHECK(requirement == nullptr, name, ": ", key, " must be ", requirement, ", but is ",
                  member);
    } else if constexpr (std::is_same_v<T, Interval>) {
      TORCH_CHECK(member.low <= member.high, name, ": ", key,
                  " must not be an empty range, but is [", member.low, ", ", member.high, "]");
    }
  });
  const Common common = std::visit([](const auto& chosen) { return chosen.common; }, optimizer);
  TORCH_CHECK(common.clip_weight_min <= common.clip_weight_max, name,
              ": clip_weight_min must not exceed clip_weight_max, but ", common.clip_weight_min,
              " > ", common.clip_weight_max);
}

}  // namespace sparseloom::optim
