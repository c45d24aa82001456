#include "training/init/init.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "training/config/load.h"
#include "training/data/labels.h"
#include "training/data/spec.h"
#include "training/init/graph.h"
#include "training/init/held_out.h"
#include "training/init/log.h"
#include "training/init/recipe.h"
#include "training/init/strays.h"
#include "training/io/tables/paths.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

/// A list with this after the name of another has its weights, as in a LIBSVM file.
constexpr std::string_view kWeightsEnding = "_values";

constexpr std::string_view kQueryColumn = "qid";

struct Columns {
  std::vector<ColumnRequest> requests;  ///< the label, then all that are not ignored
  std::set<std::string> kept;
  bool keeps_all = false;
  std::string node;               ///< of a graph
  std::set<std::string> ignored;  ///< but requested, since they may be the ids of nodes

  bool keeps(const ColumnProfile& column) const { return keeps_all || kept.contains(column.name); }
};

Columns choose_columns(const InitOptions& options, const FileOptions& files) {
  const Header header = read_header(options.file, files, {{options.label, "--label"}});
  const auto& [file, names] = header;

  Columns columns{{{header.name_of(options.label, "--label"), "--label"}}};
  std::set<std::string> taken = {columns.requests[0].name};
  for (const std::string& name : split_lists(options.ignore)) {
    const std::string& column = header.name_of(name, "--ignore");
    (!options.edges.empty() && is_named_as_nodes(column) ? columns.ignored : taken).insert(column);
  }
  if (!options.node.empty()) {
    const size_t position = find_columns(names, {{options.node, "--node"}}, file)[0].position;
    columns.node = names[position].empty() ? unnamed(position) : names[position];
  }
  for (const std::string& name : split_lists(options.keep)) {
    columns.keeps_all |= name == "*";
    columns.kept.insert(name == "*" ? "" : header.name_of(name, "--keep"));
  }
  for (size_t i = 0; i < names.size(); ++i) {
    if (!taken.contains(names[i])) {
      columns.requests.push_back(
          {names[i].empty() ? unnamed(i) : names[i], "init", names[i].empty()});
    }
  }
  return columns;
}

/// What each column but the label is for.
struct Uses {
  std::vector<std::pair<const ColumnProfile*, ColumnRole>> features;
  const ColumnProfile* split = nullptr;
  const ColumnProfile* time = nullptr;
  const ColumnProfile* group = nullptr;
};

Uses find_uses(const Profile& profile, const LabelRole& label, const Columns& columns) {
  Uses uses;
  double best_time = 0;
  std::string doubts;
  const auto leave_out = [](const ColumnProfile& column, const std::string& reason) {
    note(concat("left out ", quote(column.name), ": ", reason));
  };
  for (const ColumnProfile& column : std::span(profile.columns).subspan(1)) {
    if (column.name == columns.node || columns.ignored.contains(column.name)) {
      continue;
    }
    const auto list_named = [&](const std::string& name) {
      const auto found = std::ranges::find(profile.columns, name, &ColumnProfile::name);
      return column.is_list && found != profile.columns.end() && found->is_list;
    };
    if (column.name.ends_with(kWeightsEnding) &&
        list_named(column.name.substr(0, column.name.size() - kWeightsEnding.size()))) {
      continue;
    }
    if (column.name == kQueryColumn && !columns.kept.contains(column.name)) {
      label.task == Task::kMulticlass ? leave_out(column, "it groups the rows")
                                      : void(uses.group = &column);
      continue;
    }
    if (is_split_column(column)) {
      const bool is_better = uses.split == nullptr || loose_name(column.name) == "split";
      const ColumnProfile* other = is_better ? std::exchange(uses.split, &column) : &column;
      if (other != nullptr) {
        leave_out(*other, "another column is the split");
      }
      continue;
    }
    ColumnRole role = column_role(column, label, profile.rows);
    if (const std::string weights = concat(column.name, kWeightsEnding); list_named(weights)) {
      role = {.kind = ColumnRole::kBag, .weights = weights};
    }
    if (const double fitness = fitness_as_time(column, role, profile.rows); fitness > best_time) {
      best_time = fitness;
      uses.time = &column;
    }
    if (role.kind == ColumnRole::kLeftOut) {
      leave_out(column, role.reason);
    } else if (is_row_index(column, role, profile.rows) && !columns.kept.contains(column.name)) {
      leave_out(column, "it is an index of the rows");
    } else {
      if (is_split_flag(column)) {
        role.doubt =
            quote(column.name) +
            " may mark rows to hold out, but only a column of train, valid and test does that";
      }
      if (role.doubt.empty() && gives_label_away(column, role, label)) {
        role.doubt =
            quote(column.name) + " gives the label away, and may not be known when you predict";
      }
      if (!role.doubt.empty() && !columns.keeps(column)) {
        doubts += concat(role.doubt, "; pass --ignore ", quote(column.name),
                         " to leave it out, or ", "--keep ", quote(column.name), " to use it\n");
      }
      uses.features.emplace_back(&column, std::move(role));
    }
  }
  if (!doubts.empty()) {
    throw UserError(trim(doubts));
  }
  return uses;
}

Json data_section(const InitOptions& options, const FileOptions& files, const ColumnProfile& label,
                  const Uses& uses) {
  const ColumnProfile* split = uses.split;
  const auto marks = [&](Split wanted) {
    return split != nullptr &&
           split->share([&](auto text) { return parse_split(text) == wanted; }) > 0;
  };
  // The config may be saved in any folder, so its paths are absolute.
  Json data = {{"train", std::filesystem::absolute(options.file).string()}};
  if (!marks(Split::kValid)) {
    data["valid"] = 0.1;
    if (uses.time != nullptr) {
      data["time"] = uses.time->name;
      data["split_by_time"] = true;
    }
  }
  if (!options.test.empty()) {
    input_files(options.test);
    data["test"] = std::filesystem::absolute(options.test).string();
  }
  data["label"] = label.name;
  if (uses.group != nullptr && options.edges.empty()) {
    data["group"] = uses.group->name;
    if (data.contains("valid") && uses.time == nullptr && uses.group->values.size() > 1) {
      data["split_by_group"] = true;
    }
  }
  if (split != nullptr) {
    data["split"] = split->name;
    if (split->missing > 0 || marks(kNoSplit)) {
      data["skip_unsplit"] = true;
    }
  }
  if (label.missing > 0) {
    data["skip_unlabeled"] = true;
  }
  if (!files.columns.empty()) {
    data["columns"] = files.columns;
  }
  return data;
}

/// Adds the orders of day and month that a column of dates proves.
void add_date_orders(const ColumnProfile& column, std::set<bool>& day_first) {
  for (int32_t i = 0; i < column.values.size(); ++i) {
    if (const std::optional<bool> reading = only_reading(Quantity::kDate, column.values[i])) {
      day_first.insert(*reading);
    }
  }
}

}  // namespace

std::string InitialConfig::text() const {
  std::string text;
  for (const Node& section : config.members()) {
    text += concat(text.empty() ? "{\n  " : ",\n  ", Node(section.key()).dump(), ": ");
    if (!section.is_object() && !section.is_list()) {
      text += section.dump();
      continue;
    }
    std::string lines;
    for (const Node& item : section.is_list() ? section.elements() : section.members()) {
      lines += concat(lines.empty() ? "\n    " : ",\n    ",
                      section.is_list() ? "" : Node(item.key()).dump() + ": ", item.dump());
    }
    text += section.is_list() ? concat("[", lines, "\n  ]") : concat("{", lines, "\n  }");
  }
  return text + "\n}\n";
}

InitialConfig initial_config(const InitOptions& options) {
  const Node given = with_overrides(Json::object(), options.overrides)["data"];
  FileOptions files = parse_file_options(given);
  if (!options.columns.empty()) {
    files.columns = split_lists(options.columns);
  }
  if (!options.user.empty() || !options.item.empty()) {
    return {with_overrides(config_for_log(options, files), options.overrides), false};
  }
  if (options.label.empty()) {
    throw UserError("--label COLUMN is missing; for a log, pass --user and --item in its place");
  }
  if (!(options.time + options.users + options.items).empty()) {
    throw UserError("--time, --users and --items need --user and --item",
                    options.time.empty() ? "" : "; with a label, pass --set data.time=COLUMN");
  }
  if (options.edges.empty() && !options.node.empty()) {
    throw UserError("--node needs --edges");
  }
  Columns columns = choose_columns(options, files);
  const std::vector<ColumnRequest>& requests = columns.requests;
  Spelling spelling = parse_spelling(given);
  Profile profile = profile_columns(options.file, files, spelling, requests);
  if (profile.rows == 0) {
    throw UserError(options.file, ": has no rows");
  }
  // Lists that the user gave are taken as complete.
  const bool finds_missing = !given["missing"] && !given["missing_in"];
  Strays strays = finds_missing ? find_strays(profile) : Strays();
  if (!strays.empty()) {
    for (const auto& [name, texts] : strays) {
      spelling.missing_in[loose_name(name)] = MissingValues(texts);
    }
    profile = profile_columns(options.file, files, spelling, requests);
  }
  const LabelRole label =
      label_role(profile.columns[0],
                 std::ranges::count(profile.columns, kQueryColumn, &ColumnProfile::name) > 0);
  if (!columns.keeps(profile.columns[0])) {
    refuse_lone_labels(profile.columns[0], label.task);
  }
  note(concat("the label ", quote(profile.columns[0].name), " is read as ",
              label.task == Task::kRegression ? "a number" : concat(label.classes, " classes")));

  Json graph;
  if (!options.edges.empty()) {
    input_files(options.edges);
    graph = {{"edges", std::filesystem::absolute(options.edges).string()}, {"undirected", true}};
    const Node settings = with_overrides({{"data", {{"graph", graph}}}}, options.overrides);
    if (columns.node.empty()) {
      columns.node = find_node_column(options.file, profile, columns.kept,
                                      {parse_graph(settings["data"]["graph"]), files, spelling});
    }
    if (!columns.node.empty()) {
      graph["node"] = columns.node;
    }
  }

  const Uses uses = find_uses(profile, label, columns);
  if (uses.features.empty() && columns.node.empty()) {
    throw UserError(options.file, ": no column is left to predict the label from");
  }
  Json config = {{"version", kConfigVersion},
                 {"data", data_section(options, files, profile.columns[0], uses)}};
  if (given["time"].is_text() && config["data"].contains("valid")) {
    config["data"]["split_by_time"] = true;
  }
  const bool is_by_time = config["data"].contains("time") && !given["time"] &&
                          !given["valid"].is_text() && given["split_by_time"].boolean_or(true);
  if (is_by_time) {
    note(concat("the latest rows by ", quote(uses.time->name), " are for validation"));
  }
  for (const auto& [column, role] : uses.features) {
    if (role.kind == ColumnRole::kId && finds_missing) {
      add_null_markers(*column, strays);
    }
  }
  if (!strays.empty()) {
    config["data"]["missing_in"] = strays;
  }
  // The first rows that are read may not show it, as in a log that is sorted by day.
  std::set<bool> day_first;
  for (const auto& [column, role] : uses.features) {
    if (role.kind == ColumnRole::kDate) {
      add_date_orders(*column, day_first);
    }
  }
  if (day_first.size() == 1) {
    config["data"]["date_order"] = *day_first.begin() ? "day_first" : "month_first";
  }
  Recipe recipe(profile, !graph.is_null());
  recipe.add(uses.features, is_by_time ? uses.time : nullptr);
  if (uses.features.empty()) {
    recipe.add_with_table(columns.node, Json::object());
  }
  recipe.write(config, label);
  if (!graph.is_null()) {
    config["data"]["graph"] = graph;
    use_graph(config, Dataset(with_overrides(config, options.overrides), label.task), label,
              recipe);
  }
  InitialConfig initial{with_overrides(std::move(config), options.overrides),
                        profile.has_all_rows && graph.is_null(), graph.is_null() ? profile.rows : 0,
                        label.task == Task::kMulticlass ? label.classes : 1};
  for (const auto& [column, role] : uses.features) {
    if (role.kind == ColumnRole::kNumber && column->values.size() > 2 &&
        column->share(is_integer) == 1) {
      initial.whole_numbers.push_back(column->name);
    }
  }
  return initial;
}

}  // namespace sparseloom::training
