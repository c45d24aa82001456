#include "training/data/labels.h"

#include <algorithm>
#include <cstring>

namespace sparseloom::training {
namespace {

void put_positive_last(std::vector<std::string>& names, const Vocabulary& seen,
                       const std::vector<int64_t>& counts, const DataSpec& spec) {
  if (names.size() == 1 && (names[0] == "0" || names[0] == "1")) {
    note("every training row has the label " + names[0]);
    names = {"0", "1"};
  }
  if (names.size() < 2) {
    throw UserError("data.label: every training row has the label ", quote(names[0]));
  }
  const std::string wanted(class_name(spec.label.positive, Task::kBinary, spec.spelling.missing));
  const auto has = [&](const std::string& name) { return std::ranges::count(names, name) > 0; };
  bool swap = false;
  if (!wanted.empty()) {
    if (!has(wanted)) {
      throw UserError("data.positive: no training row has the label ", quote(wanted),
                      suggest(wanted, names));
    }
    swap = names[0] == wanted;
  } else if (has("1") || has("0")) {
    swap = names[0] == "1" || names[1] == "0";
  } else {
    swap = counts[seen.find(names[0])] < counts[seen.find(names[1])];
    note(concat("the positive class is ", quote(names[swap ? 0 : 1]),
                ", the rarer label; data.positive names another"));
  }
  if (swap) {
    std::swap(names[0], names[1]);
  }
}

}  // namespace

std::string_view class_name(std::string_view cell, Task task, const MissingValues& missing) {
  if (task != Task::kMulticlass) {
    if (const std::optional<bool> yes = parse_yes_no(cell)) {
      return *yes ? "1" : "0";
    }
  }
  return without_zero_fraction(missing.id(cell));
}

std::optional<Split> parse_split(std::string_view cell) {
  static const std::map<std::string, Split> kNames = {
      {"train", Split::kTrain}, {"training", Split::kTrain}, {"valid", Split::kValid},
      {"val", Split::kValid},   {"dev", Split::kValid},      {"validation", Split::kValid},
      {"test", Split::kTest},   {"testing", Split::kTest},   {"none", kNoSplit}};
  const auto found = kNames.find(lower_case(cell));
  return found == kNames.end() ? std::nullopt : std::optional(found->second);
}

Vocabulary choose_classes(const Vocabulary& seen, const std::vector<int64_t>& counts,
                          const DataSpec& spec) {
  std::vector<std::string> names;
  for (int32_t index = 0; index < seen.size(); ++index) {
    if (counts[index] > 0) {
      names.emplace_back(seen[index]);
    }
  }
  std::ranges::sort(names, [](const std::string& a, const std::string& b) {
    return strverscmp(a.c_str(), b.c_str()) < 0;
  });
  if (spec.label.task != Task::kMulticlass) {
    put_positive_last(names, seen, counts, spec);
  }
  Vocabulary classes;
  for (const std::string& name : names) {
    classes.add(name);
  }
  return classes;
}

}  // namespace sparseloom::training
