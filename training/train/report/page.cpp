#include "training/train/report/page.h"

#include "training/train/report/progress.h"

namespace sparseloom::training {
namespace {

constexpr const char* kPageHead = R"(<!doctype html>
<html lang=en>
<meta charset=utf-8>
<meta name=viewport content="width=device-width">
<style>
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 920px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse }
th, td { padding: .3em 1em; text-align: right; border-bottom: 1px solid #8884 }
figure { display: inline-block; width: 420px; max-width: 100%; margin: 1em 1em 0 0 }
text { font-size: 12px; fill: currentColor }
.grid { stroke: #8884 }
pre { overflow-x: auto }
</style>
)";

std::string results_table(const Results& results) {
  if (results.empty()) {
    return "<p>The config has no validation or test rows.</p>\n";
  }
  std::vector<std::string> names;
  std::string html = "<table><tr><th>";
  for (const auto& [name, value] : results[0].second.metrics) {
    if (!name.starts_with(kBaselinePrefix)) {
      html += "<th>" + escape_html(names.emplace_back(name));
    }
  }
  const auto add_row = [&](const std::string& title, const Evaluation& evaluation,
                           const std::string& prefix) {
    html += "\n<tr><th>" + title;
    for (const std::string& name : names) {
      const std::optional<double> value = evaluation.metric(prefix + name);
      html += "<td>" + (value ? format_fixed(*value, 4) : "none");
    }
  };
  for (const auto& [split, evaluation] : results) {
    add_row(split, evaluation, "");
    if (names.size() < evaluation.metrics.size()) {
      add_row(split + ", by popularity", evaluation, kBaselinePrefix);
    }
  }
  return html + "</table>\n";
}

Curve curve_of(const std::vector<Node>& history, const char* split, const std::string& metric) {
  Curve curve;
  for (const Node& record : history) {
    if (const Node value = record[split][metric]) {
      curve.push_back({record["epoch"].number(), value.number()});
    }
  }
  return curve;
}

std::string learning_curves(const std::vector<Node>& history) {
  std::string html;
  for (const char* split : {"train", "valid"}) {
    for (const Node& metric : history.empty() ? history : history.back()[split].members()) {
      const std::string& name = metric.key();
      Chart chart{name, "epoch", name, {{split, curve_of(history, split, name)}}};
      if (Curve baseline = curve_of(history, split, kBaselinePrefix + name); !baseline.empty()) {
        chart.curves.emplace_back("popularity", std::move(baseline));
      }
      html += name.starts_with(kBaselinePrefix) ? "" : draw(chart);
    }
  }
  return html;
}

std::string classifier_charts(const Results& results) {
  Chart roc{"ROC", "false positive rate", "true positive rate", {}, true};
  Chart calibration{"Calibration", "predicted probability", "share of positives", {}, true};
  for (const auto& [split, evaluation] : results) {
    roc.curves.emplace_back(split, evaluation.roc);
    calibration.curves.emplace_back(split, evaluation.calibration);
  }
  return draw(roc) + draw(calibration);
}

}  // namespace

std::string report_page(const std::string& title, const Node& config,
                        const std::vector<Node>& history, int64_t best_epoch,
                        const Results& results) {
  return concat(kPageHead, "<title>", escape_html(title), "</title>\n<h1>", escape_html(title),
                "</h1>\n<p>The model is that of epoch ", best_epoch, ".</p>\n",
                results_table(results), classifier_charts(results), "<h2>Learning curves</h2>\n",
                learning_curves(history), "<h2>Config</h2>\n<pre>", escape_html(config.dump(2)),
                "</pre>\n</html>\n");
}

}  // namespace sparseloom::training
