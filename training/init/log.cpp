#include "training/init/log.h"

#include "training/config/load.h"
#include "training/data/dataset.h"
#include "training/data/encoding.h"
#include "training/init/held_out.h"
#include "training/init/log_model.h"
#include "training/init/recipe.h"
#include "training/init/strays.h"

namespace sparseloom::training {
namespace {

bool is_listed(const std::string& column, const std::vector<std::string>& lists) {
  return std::ranges::any_of(split_lists(lists), [&](const std::string& name) {
    return loose_name(name) == loose_name(column);
  });
}

std::vector<ColumnRequest> requests_for(const Header& header, const std::string& first,
                                        const std::vector<std::string>& left_out) {
  std::vector<ColumnRequest> requests = {{first, "init"}};
  for (const std::string& name : header.names) {
    if (!name.empty() && name != first && !is_listed(name, left_out)) {
      requests.push_back({name, "init"});
    }
  }
  return requests;
}

/// Builds a config's `data`, `tables` and `features`.
class LogColumns {
 public:
  LogColumns(const InitOptions& options, const FileOptions& files)
      : options_(options),
        given_(with_overrides(Json::object(), options.overrides)["data"]),
        files_(files),
        spelling_(parse_spelling(given_)) {
    const Header header =
        read_header(options.file, files, {{options.user, "--user"}, {options.item, "--item"}});
    columns_ = header.names;
    Json& data = config_["data"] = {{"train", std::filesystem::absolute(options.file).string()}};
    if (!options.test.empty()) {
      data["test"] = std::filesystem::absolute(options.test).string();
    }
    if (!options.time.empty()) {
      data["time"] = header.name_of(options.time, "--time");
    }
    data["log"] = {{"user", header.name_of(options.user, "--user")},
                   {"item", header.name_of(options.item, "--item")}};
    if (!files.columns.empty()) {
      data["columns"] = files.columns;
    }
    look_at_other_columns(header);
    parts_.item = add_feature(data["log"]["item"], Json::object(), Json::object());
    add_attributes("item", options.items, parts_.item_attributes);
    add_attributes("user", options.users, parts_.user_attributes);
    for (const std::string& name : split_lists(options.ignore)) {
      find_columns(columns_, {{name, "--ignore", /*optional=*/false, false, /*is_read=*/false}},
                   options.file);
    }
  }

  Json& config() { return config_; }
  LogParts& parts() { return parts_; }

 private:
  void look_at_other_columns(const Header& header) {
    Json& data = config_["data"];
    std::vector<ColumnRequest> requests =
        requests_for(header, data["log"]["user"], options_.ignore);
    std::erase_if(requests, [&](const ColumnRequest& request) {
      return request.name == data["log"]["item"].get<std::string>() ||
             request.name == given_["time"].text_or(data.value("time", ""));
    });
    if (requests.size() < 2) {
      return;
    }
    const Profile profile = profile_columns(options_.file, files_, spelling_, requests);
    for (const ColumnProfile& column : std::span(profile.columns).subspan(1)) {
      if (is_split_column(column) && !data.contains("split")) {
        data["split"] = column.name;
        if (column.missing > 0) {
          data["skip_unsplit"] = true;
        }
      } else if (is_split_flag(column)) {
        throw UserError(
            quote(column.name), " may mark rows to hold out, but only a column of train, ",
            "valid and test does that; pass --ignore ", quote(column.name), " to train on all");
      } else if (!data.contains("time") && !given_["time"] &&
                 (is_named_as_time(column.name) ||
                  role_of(column, profile).kind == ColumnRole::kDate)) {
        note(concat("left out ", quote(column.name), "; if it orders the rows, pass it as --time"));
      } else {
        note(concat("left out ", quote(column.name), ": every row of a log counts alike"));
      }
    }
  }

  static ColumnRole role_of(const ColumnProfile& column, const Profile& profile) {
    return column_role(column, {.sample = std::vector<double>(column.sample.size(), NAN)},
                       profile.rows);
  }

  /// The log's own column, or else the only one that is called as ids of that kind are.
  static std::string key_of(const Header& header, const std::string& column,
                            const std::string& side) {
    const std::string name = loose_name(column);
    const std::string stem = name.ends_with("id") ? name.substr(0, name.size() - 2) : name;
    for (const std::string& wanted :
         {name, stem + "id", stem, side, side + "id", std::string("id")}) {
      const auto found = std::ranges::find(header.names, wanted, loose_name);
      if (found != header.names.end() && !wanted.empty()) {
        return *found;
      }
    }
    throw UserError("--", side, "s: ", header.file, " has no column ", quote(column),
                    "; name its column of ids with --set data.log.", side, "_key=COLUMN");
  }

  void add_attributes(const std::string& side, const std::string& file,
                      std::vector<std::string>& names) {
    if (file.empty()) {
      return;
    }
    Json& log = config_["data"]["log"];
    const std::string column = log[side];
    const Node given_key = given_["log"][side + "_key"];
    const FileOptions files{
        .encoding = files_.encoding, .quoted = files_.quoted, .escaped = files_.escaped};
    const Header header =
        read_header(file, files, {{given_key.text_or(column), "", /*optional=*/true}});
    const std::string key =
        given_key ? header.name_of(given_key.text(), "--set") : key_of(header, column, side);
    columns_.insert(columns_.end(), header.names.begin(), header.names.end());
    log[side + "s"] = std::filesystem::absolute(file).string();
    if (loose_name(key) != loose_name(column)) {
      log[side + "_key"] = key;
    }

    const Profile profile =
        profile_attributes(file, files, requests_for(header, key, options_.ignore));
    std::vector<std::pair<const ColumnProfile*, ColumnRole>> used;
    for (const ColumnProfile& attribute : std::span(profile.columns).subspan(1)) {
      const ColumnRole role = role_of(attribute, profile);
      const bool is_kept =
          is_listed(attribute.name, options_.keep) || is_listed("*", options_.keep);
      if (role.kind == ColumnRole::kLeftOut || is_row_index(attribute, role, profile.rows)) {
        note(concat("left out ", quote(attribute.name), ": ",
                    role.reason.empty() ? "it is an index of the rows" : role.reason));
      } else if (!role.doubt.empty() && !is_kept) {
        throw UserError(role.doubt, "; pass --ignore ", quote(attribute.name),
                        " to leave it out, or --keep ", quote(attribute.name), " to use it");
      } else {
        used.emplace_back(&attribute, role);
      }
    }
    Recipe recipe(profile, /*is_graph=*/false);
    recipe.add(used, nullptr);
    for (const auto& [name, feature] : recipe.features().items()) {
      Json own = feature;
      own["of"] = side;
      names.push_back(add_feature(name, own, recipe.tables().value(name, Json())));
    }
  }

  Profile profile_attributes(const std::string& file, const FileOptions& files,
                             const std::vector<ColumnRequest>& requests) {
    Profile profile = profile_columns(file, files, spelling_, requests);
    if (profile.rows == 0) {
      throw UserError(file, ": has no rows");
    }
    profile.columns[0] = {.name = requests[0].name};  // Ids have no strays.
    const Strays strays =
        given_["missing"] || given_["missing_in"] ? Strays() : find_strays(profile);
    for (const auto& [name, texts] : strays) {
      spelling_.missing_in[loose_name(name)] = MissingValues(texts);
      config_["data"]["missing_in"][name] = texts;
    }
    return strays.empty() ? profile : profile_columns(file, files, spelling_, requests);
  }

  /// With a table of its own, unless `table` is null. Returns its name.
  std::string add_feature(const std::string& wanted, Json feature, Json table) {
    std::string name = parts_.fresh_name(wanted);
    if (name != wanted && !feature.contains("column") && !feature.contains("columns")) {
      feature["column"] = wanted;
    }
    if (!table.is_null()) {
      feature["table"] = name;
      config_["tables"][name] = std::move(table);
    }
    config_["features"][name] = std::move(feature);
    return name;
  }

  const InitOptions& options_;
  Node given_;
  FileOptions files_;
  Spelling spelling_;
  std::vector<std::string> columns_;  // of all the files
  Json config_ = {{"version", kConfigVersion}};
  LogParts parts_;
};

}  // namespace

Json config_for_log(const InitOptions& options, const FileOptions& files) {
  if (options.user.empty() || options.item.empty()) {
    throw UserError("a log needs both --user and --item");
  }
  if (!(options.label + options.edges + options.node).empty()) {
    throw UserError(
        "--user and --item make the rows a log, which has no --label, --edges or --node");
  }
  LogColumns columns(options, files);
  std::vector<std::string> of_data;
  std::ranges::copy_if(options.overrides, std::back_inserter(of_data),
                       [](const std::string& setting) { return setting.starts_with("data"); });
  const Dataset rows(with_overrides(columns.config(), of_data), Task::kUnlabeled);
  choose_log_model(columns.config(), *rows.encoder().encoding(), columns.parts());
  return columns.config();
}

}  // namespace sparseloom::training
