// The features, tables and layers that `init` gives to columns.
#pragma once

#include <nlohmann/json.hpp>
#include <set>

#include "training/config/node.h"
#include "training/init/roles.h"

namespace sparseloom::training {

class Recipe {
 public:
  Recipe(const Profile& profile, bool is_graph) : rows_(profile.rows), is_graph_(is_graph) {
    for (const ColumnProfile& column : profile.columns) {
      names_.insert(column.name);
    }
  }

  /// `time` is the column whose latest rows are held out, if there is one.
  void add(const std::vector<std::pair<const ColumnProfile*, ColumnRole>>& columns,
           const ColumnProfile* time);
  void add_with_table(const std::string& name, Json feature);
  /// Adds all but `data` to the config.
  void write(Json& config, const LabelRole& label);
  const Json& features() const { return features_; }
  const Json& tables() const { return tables_; }
  /// One that no column, feature or layer has.
  std::string fresh_name(std::string name);

 private:
  void add_number(const ColumnProfile& column, const ColumnRole& role, bool is_one_of_many);
  void add_ids(const ColumnProfile& column, const ColumnRole& role, bool is_for_later_rows);

  int64_t rows_;
  bool is_graph_;
  std::set<std::string> names_;
  std::array<std::string, 2>
      groups_;  // the features that hold many numbers, plain and heavy-tailed
  Json tables_ = Json::object();
  Json features_ = Json::object();
};

}  // namespace sparseloom::training
