#include "training/data/init.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <set>

#include "training/config/load.h"
#include "training/data/files/partitions.h"
#include "training/data/files/paths.h"
#include "training/data/init/roles.h"
#include "training/data/init/strays.h"
#include "training/data/labels.h"
#include "training/data/spec.h"
#include "training/data/values/quantities.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kDim = 16;
constexpr int64_t kHashBuckets = 1 << 20;

std::vector<std::string> split_lists(const std::vector<std::string>& lists) {
  std::vector<std::string> names;
  for (const std::string& list : lists) {
    for_each_part(list, ",", [&](std::string_view name) { names.emplace_back(name); });
  }
  return names;
}

/// The label, then every other column that has a name and is not ignored.
std::vector<ColumnRequest> choose_columns(const InitOptions& options, const FileOptions& files) {
  const std::vector<std::filesystem::path> parts = input_files(options.file);
  const auto filled = std::ranges::find_if(parts, [](auto& part) { return !is_empty(part); });
  const std::string file = (filled == parts.end() ? parts.front() : *filled).string();
  const ColumnRequest label{options.label, "--label"};
  const std::vector<std::string> names = open_part(file, files, {label})->names();

  std::vector<bool> taken(names.size());
  const int label_position = find_column(names, label, file);
  taken[label_position] = true;
  for (const std::string& name : split_lists(options.ignore)) {
    taken[find_column(names, {name, "--ignore"}, file)] = true;
  }
  std::vector<ColumnRequest> requests = {{names[label_position], "--label"}};
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i].empty()) {
      note(concat("left out column ", i + 1, ": it has no name"));
    } else if (!taken[i]) {
      requests.push_back({names[i], "init"});
    }
  }
  return requests;
}

/// Builds the features and their tables, under names that do not collide.
class Inputs {
 public:
  Inputs(const Profile& profile, int64_t min_count) : min_count_(min_count) {
    for (const ColumnProfile& column : profile.columns) {
      names_.push_back(column.name);
    }
  }

  Json tables = Json::object();
  Json features = Json::object();

  void add(const ColumnProfile& column, const ColumnRole& role, int64_t rows) {
    const std::string& name = column.name;
    if (role.kind == ColumnRole::kNumber) {
      features[name] = {{"type", "number"}};
      if (role.heavy_tailed) {
        features[name]["transform"] = "log";
      }
      if (column.values.size() > 2 || column.missing > 0) {
        add_with_table(fresh_name(name + "_bucket"), {{"type", "buckets"}, {"column", name}});
      }
    } else if (role.kind == ColumnRole::kDate) {
      add_with_table(name, {{"type", "date"}, {"parts", {"year", "month", "weekday", "hour"}}});
    } else {
      Json feature = Json::object();
      if (role.kind == ColumnRole::kBag) {
        feature =
            role.separator.empty() ? Json{{"type", "bag"}} : Json{{"separator", role.separator}};
      }
      if (role.brackets) {
        feature["brackets"] = true;
      }
      add_with_table(name, std::move(feature));
      // Counting stops only when there are very many values.
      const bool unbounded = role.kind == ColumnRole::kId && rows >= 2 * kHashBuckets &&
                             column.counted + column.missing < rows / 2;
      if (unbounded) {
        tables[name]["hash_buckets"] = kHashBuckets;
      } else if (min_count_ > 1) {
        tables[name]["min_count"] = min_count_;
      }
    }
  }

  std::string fresh_name(std::string name) {
    while (std::ranges::count(names_, name) > 0) {
      name += '_';
    }
    return names_.emplace_back(name);
  }

 private:
  void add_with_table(const std::string& name, Json feature) {
    tables[name] = {{"dim", kDim}, {"initializer", {{"type", "normal"}, {"scale", 0.02}}}};
    feature["table"] = name;
    features[name] = std::move(feature);
  }

  int64_t min_count_;
  std::vector<std::string> names_;
};

Json data_section(const InitOptions& options, const FileOptions& files, const ColumnProfile& label,
                  const ColumnProfile* split) {
  const auto marks = [&](Split wanted) {
    return split != nullptr &&
           split->share([&](auto text) { return parse_split(text) == wanted; }) > 0;
  };
  // The config may be saved in any folder, so its paths are absolute.
  Json data = {{"train", std::filesystem::absolute(options.file).string()}};
  if (!marks(Split::kValid)) {
    data["valid"] = 0.1;
  }
  if (!options.test.empty()) {
    input_files(options.test);
    data["test"] = std::filesystem::absolute(options.test).string();
  }
  data["label"] = label.name;
  if (split != nullptr) {
    data["split"] = split->name;
  }
  if (label.missing > 0) {
    note(concat(label.missing, " rows have no label; data.skip_unlabeled leaves them out"));
    if (!label.missing_spelling.empty()) {
      note(concat("warning: the label ", quote(label.missing_spelling),
                  " is read as missing; if it is a "
                  "class, run init again with --set 'data.missing=[]'"));
    }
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

/// Embeddings and numbers into one small network, stopped early on the validation rows.
void add_model(Json& config, Inputs& inputs, const LabelRole& label, int64_t rows) {
  Json names = Json::array();
  for (const auto& feature : inputs.features.items()) {
    names.push_back(feature.key());
  }
  const std::string joined = inputs.fresh_name("joined");
  const int64_t outputs = label.task == Task::kMulticlass ? label.classes : 1;
  config["model"] = {{{"name", joined}, {"type", "concat"}, {"inputs", names}},
                     {{"name", inputs.fresh_name("output")},
                      {"type", "mlp"},
                      {"inputs", {joined}},
                      {"units", {128, 64, outputs}},
                      {"dropout", 0.2}}};
  config["loss"] = label.task == Task::kRegression ? "mean_squared_error"
                   : label.task == Task::kBinary   ? "binary_cross_entropy"
                                                   : "cross_entropy";
  config["optimizer"] = {{"type", "adam"}, {"learning_rate", 0.001}};
  // An epoch has enough steps to learn from, and few enough to stop before it overfits.
  const auto batch_size = std::clamp<uint64_t>(std::bit_floor<uint64_t>(rows / 64), 16, 4096);
  config["train"] = {
      {"epochs", 100}, {"patience", rows < 2000 ? 10 : 3}, {"batch_size", batch_size}, {"seed", 0}};
}

/// One line for each key of a section, or layer of the model.
std::string format(const Node& config) {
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

}  // namespace

std::string initial_config(const InitOptions& options) {
  const Node given = with_overrides(Json::object(), options.overrides)["data"];
  FileOptions files = parse_file_options(given);
  if (!options.columns.empty()) {
    files.columns = split_lists(options.columns);
  }
  const std::vector<ColumnRequest> requests = choose_columns(options, files);
  Spelling spelling = parse_spelling(given);
  Profile profile = profile_columns(options.file, files, spelling, requests);
  if (profile.rows == 0) {
    throw UserError(options.file, ": has no rows");
  }
  // Lists that the user gave are taken as complete.
  const Strays strays = given["missing"] || given["missing_in"] ? Strays() : find_strays(profile);
  if (!strays.empty()) {
    spelling.missing_in = strays;
    profile = profile_columns(options.file, files, spelling, requests);
  }
  warn_of_lone_labels(profile.columns[0]);
  const LabelRole label = label_role(profile.columns[0]);
  note(concat("the label ", quote(profile.columns[0].name), " is read as ",
              label.task == Task::kRegression ? "a number" : concat(label.classes, " classes")));

  Inputs inputs(profile, /*min_count=*/std::clamp<int64_t>(profile.rows / 500, 1, 10));
  const ColumnProfile* split = nullptr;
  std::set<bool> day_first;
  for (const ColumnProfile& column : std::span(profile.columns).subspan(1)) {
    const ColumnRole role = column_role(column, label, profile.rows);
    if (role.kind == ColumnRole::kLeftOut) {
      note(concat("left out ", quote(column.name), ": ", role.reason));
    } else if (role.kind == ColumnRole::kSplit) {
      split = &column;
    } else {
      inputs.add(column, role, profile.rows);
      if (role.kind == ColumnRole::kDate) {
        add_date_orders(column, day_first);
      }
      if (gives_label_away(column, role, label)) {
        note(concat("warning: ", quote(column.name),
                    " gives the label away; if it is not known when you predict, run init again "
                    "with --ignore ",
                    quote(column.name)));
      }
    }
  }
  if (inputs.features.empty()) {
    throw UserError(options.file, ": no column is left to predict the label from");
  }

  Json config = {{"version", kConfigVersion},
                 {"data", data_section(options, files, profile.columns[0], split)},
                 {"tables", inputs.tables},
                 {"features", inputs.features}};
  if (!strays.empty()) {
    config["data"]["missing_in"] = strays;
  }
  // The first rows that are read may not show it, as in a log that is sorted by day.
  if (day_first.size() == 1) {
    config["data"]["date_order"] = *day_first.begin() ? "day_first" : "month_first";
  }
  add_model(config, inputs, label, profile.rows);
  return format(with_overrides(std::move(config), options.overrides));
}

}  // namespace sparseloom::training
