#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "training/model/objectives/evaluation.h"

namespace sparseloom::training {

struct Chart {
  std::string title;
  std::string x_label;
  std::string y_label;
  /// Each has a name for the legend.
  std::vector<std::pair<std::string, Curve>> curves;
  /// Both axes run from 0 to 1, with the diagonal drawn.
  bool is_unit_square = false;
};

/// An HTML figure with the chart as inline SVG.
std::string draw(const Chart& chart);

std::string escape_html(std::string_view text);

}  // namespace sparseloom::training
