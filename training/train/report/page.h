#pragma once

#include "training/model/objectives/evaluation.h"

namespace sparseloom::training {

/// The final figures, as in {"valid", ...}, {"test", ...}.
using Results = std::vector<std::pair<std::string, Evaluation>>;

/// report.html, which needs no other file and has no scripts.
std::string report_page(const std::string& title, const Node& config,
                        const std::vector<Node>& history, int64_t best_epoch,
                        const Results& results);

}  // namespace sparseloom::training
