#include "training/train/report/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <sstream>

namespace sparseloom::training {
namespace {

constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73"};
constexpr size_t kMostPointsWithMarkers = 30;

struct Axis {
  double first_pixel;
  double last_pixel;
  double low = INFINITY;
  double high = -INFINITY;
  double step = 1;

  void include(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
  }

  /// Widens the range to about five steps of 1, 2 or 5 times a power of ten.
  void round(double least_step) {
    const double span = std::max({high - low, std::abs(high) * 1e-3, 1e-9});
    const double power = std::pow(10, std::floor(std::log10(span / 5)));
    const double multiple = span / 5 / power;
    step = std::max(least_step, power * (multiple > 5 ? 10 : multiple > 2.01 ? 5 : 2));
    low = std::floor(low / step) * step;
    high = std::max(std::ceil(high / step) * step, low + step);
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (long i = std::lround(low / step); i <= std::lround(high / step); ++i) {
      values.push_back(i * step);
    }
    return values;
  }

  double pixel(double value) const {
    return first_pixel + (value - low) / (high - low) * (last_pixel - first_pixel);
  }
};

void draw_frame(std::ostream& svg, const Chart& chart, const Axis& x, const Axis& y) {
  for (const double tick : x.ticks()) {
    svg << "<path class=grid d='M" << x.pixel(tick) << ' ' << y.first_pixel << 'V' << y.last_pixel
        << "'/><text text-anchor=middle x=" << x.pixel(tick) << " y=" << y.first_pixel + 16 << '>'
        << tick << "</text>";
  }
  for (const double tick : y.ticks()) {
    svg << "<path class=grid d='M" << x.first_pixel << ' ' << y.pixel(tick) << 'H' << x.last_pixel
        << "'/><text text-anchor=end x=" << x.first_pixel - 6 << " y=" << y.pixel(tick) + 4 << '>'
        << tick << "</text>";
  }
  if (chart.is_unit_square) {
    svg << "<path class=grid d='M" << x.first_pixel << ' ' << y.first_pixel << 'L' << x.last_pixel
        << ' ' << y.last_pixel << "'/>";
  }
  svg << "<text text-anchor=middle x=235 y=295>" << escape_html(chart.x_label) << "</text>"
      << "<text text-anchor=middle transform='translate(12 135) rotate(-90)'>"
      << escape_html(chart.y_label) << "</text>";
}

void draw_curve(std::ostream& svg, const Curve& curve, const char* colour, const Axis& x,
                const Axis& y) {
  svg << "<polyline fill=none stroke-width=2 stroke='" << colour << "' points='";
  for (const Point& point : curve) {
    svg << x.pixel(point.x) << ',' << y.pixel(point.y) << ' ';
  }
  svg << "'/>";
  if (curve.size() <= kMostPointsWithMarkers) {
    for (const Point& point : curve) {
      svg << "<circle cx=" << x.pixel(point.x) << " cy=" << y.pixel(point.y) << " r=3 fill='"
          << colour << "'/>";
    }
  }
}

}  // namespace

std::string draw(const Chart& chart) {
  Axis x{.first_pixel = 65, .last_pixel = 405};
  Axis y{.first_pixel = 260, .last_pixel = 10};
  for (const auto& [name, curve] : chart.curves) {
    for (const Point& point : curve) {
      x.include(point.x);
      y.include(point.y);
    }
  }
  if (x.low > x.high) {
    return "";
  }
  if (chart.is_unit_square) {
    x.low = y.low = 0;
    x.high = y.high = 1;
  }
  x.round(chart.is_unit_square ? 0 : 1);
  y.round(0);

  std::ostringstream legend;
  std::ostringstream svg;
  draw_frame(svg, chart, x, y);
  for (size_t i = 0; i < chart.curves.size(); ++i) {
    const auto& [name, curve] = chart.curves[i];
    const char* colour = kColours[i % kColours.size()];
    if (!curve.empty()) {
      draw_curve(svg, curve, colour, x, y);
      legend << " <span style='color:" << colour << "'>&#9679; " << escape_html(name) << "</span>";
    }
  }
  return "<figure><figcaption><b>" + escape_html(chart.title) + "</b>" + legend.str() +
         "</figcaption><svg viewBox='0 0 420 300' role=img>" + svg.str() + "</svg></figure>\n";
}

std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (std::string_view("<>&\"'").find(c) == std::string_view::npos) {
      escaped += c;
    } else {
      escaped += "&#" + std::to_string(c) + ";";
    }
  }
  return escaped;
}

}  // namespace sparseloom::training
