// The flags of `init`.
#pragma once

#include <string>
#include <vector>

#include "training/io/values/words.h"

namespace sparseloom::training {

struct InitOptions {
  std::string file;
  std::string label;
  std::string edges;  ///< --edges, or empty
  std::string node;   ///< --node, or empty
  std::string user;   ///< with `item`, makes the file a log
  std::string item;
  std::string time;
  std::string users;  ///< a file of attributes, or empty
  std::string items;
  std::vector<std::string> ignore;     ///< each --ignore; one may list several, with commas
  std::vector<std::string> keep;       ///< each --keep, likewise; "*" is every column
  std::string test;                    ///< --test, or empty
  std::vector<std::string> columns;    ///< each --columns, likewise: names for a headerless file
  std::vector<std::string> overrides;  ///< each --set; those of `data` also say how to read
};

inline std::vector<std::string> split_lists(const std::vector<std::string>& lists) {
  std::vector<std::string> names;
  for (const std::string& list : lists) {
    for_each_part(list, ",", [&](std::string_view name) { names.emplace_back(name); });
  }
  return names;
}

}  // namespace sparseloom::training
