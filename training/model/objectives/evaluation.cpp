#include "training/model/objectives/evaluation.h"

#include <nlohmann/json.hpp>

#include "training/io/values/format.h"

namespace sparseloom::training {

std::optional<double> Evaluation::metric(const std::string& name) const {
  for (const auto& [key, value] : metrics) {
    if (key == name) {
      return value;
    }
  }
  return std::nullopt;
}

Json Evaluation::json() const {
  Json object = Json::object();
  for (const auto& [name, value] : metrics) {
    object[name] = value ? Json(*value) : Json();
  }
  return object;
}

std::string Evaluation::summary(bool with_baselines) const {
  std::string text;
  for (const auto& [name, value] : metrics) {
    if (name.starts_with(kBaselinePrefix)) {
      continue;
    }
    text += concat(text.empty() ? "" : "  ", name, " ", value ? format_fixed(*value, 4) : "none");
    if (const auto baseline = metric(kBaselinePrefix + name); baseline && with_baselines) {
      text += concat(" (popularity ", format_fixed(*baseline, 4), ")");
    }
  }
  return text;
}

bool lower_is_better(const std::string& metric) {
  return metric == "log_loss" || metric == "rmse" || metric == "mae";
}

}  // namespace sparseloom::training
