#include "training/data/log/spec.h"

#include <algorithm>

namespace sparseloom::training {
namespace {

constexpr int64_t kMaxHistoryLength = 4096;

PartySpec parse_party(const Node& log, const std::string& name) {
  const Node files = log[name + "s"];
  const std::string column = filled_text_or(log[name].required());
  return {name, column, files ? some_texts(files) : Node::Names(),
          filled_text_or(log[name + "_key"], column)};
}

Side side_of(const Node& node, const FeatureSpec& feature, const LogSpec& log) {
  if (node["of"]) {
    return node["of"].choice({"user", "item"}) == "user" ? Side::kUser : Side::kItem;
  }
  for (const Side side : {Side::kUser, Side::kItem}) {
    if (std::ranges::count(feature.columns, log.of(side).column) > 0) {
      return side;
    }
  }
  if (!log.users.files.empty() && !log.items.files.empty()) {
    node.fail(R"(needs "of": "user" or "item", to say which file has its column)");
  }
  return log.users.files.empty() ? Side::kItem : Side::kUser;
}

void parse_hold_out(const Node& data, DataSpec& spec, LogSpec& log) {
  const Node moment = data["split_by_time"];
  if (moment.is_text() || moment.is_number()) {
    log.valid_from = moment.is_text() ? filled_text_or(moment) : moment.dump();
    if (data["valid"] || data["test"].is_number()) {
      moment.fail("is a time, from which all rows are for validation; so it goes with neither ",
                  "data.valid nor a fraction in data.test");
    }
  } else if (!data["valid"] && spec.split_by_time) {
    spec.splits[1].fraction = 0.1;
  } else {
    log.holds_out_last = !data["valid"];
  }
}

}  // namespace

void parse_log(const Node& config, DataSpec& spec) {
  const Node data = config["data"];
  const Node node = data["log"].allow_keys({"user", "item", "users", "items", "user_key",
                                            "item_key", "ordered", "length", "valid_users"});
  for (const char* key : {"label", "weight", "graph", "user", "threshold", "skip_unlabeled"}) {
    if (data[key]) {
      data[key].fail("does not go with data.log, in which every row is one user's one item");
    }
  }
  LogSpec& log = spec.log.emplace(parse_party(node, "user"), parse_party(node, "item"));
  log.is_ordered = node["ordered"].boolean_or(!spec.time_column.empty());
  log.length = node["length"].integer_or(50, 1, kMaxHistoryLength);
  log.valid_users = node["valid_users"].integer_or(30'000, 1);
  if (log.is_ordered && spec.time_column.empty()) {
    node["ordered"].fail("needs data.time, the column to order a user's rows by");
  }
  if (log.users.column == log.items.column || spec.time_column == log.users.column ||
      spec.time_column == log.items.column) {
    node.fail("the user, the item and the time must be different columns");
  }
  parse_hold_out(data, spec, log);

  for (FeatureSpec& feature : spec.features) {
    const Node entry = config["features"][feature.info.name];
    if (feature.type == FeatureType::kHistory || feature.info.name == "history") {
      entry.fail(R"(a log has its own history, which layers take as the input "history")");
    }
    feature.info.side = side_of(entry, feature, log);
    if (const PartySpec& party = log.of(feature.info.side);
        party.files.empty() && !is_own_id(feature, log)) {
      entry.fail("is an attribute, and needs a file of those in data.log.", party.name, "s");
    }
  }
}

bool is_own_id(const FeatureSpec& feature, const LogSpec& log) {
  return feature.type == FeatureType::kId && feature.columns[0] == log.of(feature.info.side).column;
}

}  // namespace sparseloom::training
