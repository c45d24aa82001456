// From a file and --set flags to a config.
#pragma once

#include <filesystem>

#include "training/config/node.h"

namespace sparseloom::training {

inline constexpr int64_t kConfigVersion = 1;

/// Reads a config, checks its version, applies each "KEY=VALUE" of `overrides`, and makes the paths
/// under `data` absolute. `dump(2)` of the result loads as the same config from any folder. The
/// caller checks the top-level keys, among which it allows "version" and "$schema".
Node load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides = {});

/// Applies each "KEY=VALUE", whose paths start from the current folder.
Node with_overrides(Json config, const std::vector<std::string>& overrides);

/// Parses JSON that may have comments and a byte-order mark. Refuses duplicate keys, and text past
/// the limit of nesting. Errors start with `origin`.
Node parse_json(std::string_view text, const std::string& origin);

}  // namespace sparseloom::training
