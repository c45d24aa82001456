#include "training/data/labels.h"

#include <algorithm>
#include <cstring>

#include "training/data/values/ids.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

/// "1" or "0" for the words that mean nothing else. Any other id is itself.
std::string_view plain_answer(std::string_view id) {
  const std::string word = lower_case(id);
  return word == "true" || word == "yes" ? "1" : word == "false" || word == "no" ? "0" : id;
}

bool are_one_answer(std::string_view a, std::string_view b) {
  const auto is_plain = [](std::string_view id) { return is_digit(plain_answer(id)[0]); };
  const std::optional<bool> answer = parse_yes_no(a);
  return answer && answer == parse_yes_no(b) &&
         (is_plain(a) || is_plain(b) || lower_case(a) == lower_case(b));
}

/// 1 for a class that is positive by its name, -1 for one that is negative, and else 0.
int sign_of(const std::string& name) {
  const std::string word = lower_case(name);
  if (const std::optional<bool> answer = parse_yes_no(word)) {
    return *answer ? 1 : -1;
  }
  return word == "+" || word == "pos" || word == "positive" ? 1 : 0;
}

void put_positive_last(std::vector<std::string>& names, const Vocabulary& seen,
                       const std::vector<int64_t>& counts, const DataSpec& spec) {
  if (names.size() == 1 && parse_yes_no(names[0])) {
    note("every training row has the label " + names[0]);
    names = {"0", "1"};
    return;
  }
  if (names.size() < 2) {
    throw UserError("data.label: every training row has the label ", quote(names[0]));
  }
  bool swap = sign_of(names[0]) > sign_of(names[1]);
  if (const std::string& wanted = spec.label.positive; !wanted.empty()) {
    const int32_t index = find_class(seen, Ids(Spelling{}, 0).of(wanted), Task::kBinary);
    if (index == Vocabulary::kUnknown) {
      throw UserError("data.positive: no training row has the label ", quote(wanted),
                      suggest(wanted, names));
    }
    swap = names[0] == seen[index];
  } else if (sign_of(names[0]) == sign_of(names[1])) {
    swap = counts[seen.find(names[0])] < counts[seen.find(names[1])];
    note(concat("the positive class is ", quote(names[swap ? 0 : 1]),
                ", the rarer label; data.positive names another"));
  }
  if (swap) {
    std::swap(names[0], names[1]);
  }
}

}  // namespace

int32_t ClassFinder::add(std::string_view id) {
  const int32_t spelling = spellings_.add(id);
  if (spelling < std::ssize(class_of_spelling_)) {
    return class_of_spelling_[spelling];
  }
  if (!is_binary_ || !parse_yes_no(id)) {
    return class_of_spelling_.emplace_back(classes_.add(id));
  }
  // It joins a class only if it means the same as all of that class's spellings.
  std::map<int32_t, bool> fits;
  for (const int32_t other : answers_) {
    bool& all_fit = fits.try_emplace(class_of_spelling_[other], true).first->second;
    all_fit = all_fit && are_one_answer(id, spellings_[other]);
  }
  answers_.push_back(spelling);
  const auto found = std::ranges::find(fits, true, [](auto& entry) { return entry.second; });
  return class_of_spelling_.emplace_back(found != fits.end() ? found->first
                                                             : classes_.add(plain_answer(id)));
}

int32_t find_class(const Vocabulary& classes, std::string_view id, Task task) {
  for (const std::string_view name : {id, without_zero_fraction(id)}) {
    if (const int32_t index = classes.find(name); index != Vocabulary::kUnknown) {
      return index;
    }
  }
  const auto is_class = [&](int32_t index) {
    return task != Task::kMulticlass && index < classes.size() &&
           are_one_answer(id, classes[index]);
  };
  return is_class(0) == is_class(1) ? Vocabulary::kUnknown : is_class(1) ? 1 : 0;
}

std::optional<Split> parse_split(std::string_view cell) {
  static const std::map<std::string, Split> kNames = {
      {"train", Split::kTrain}, {"training", Split::kTrain}, {"valid", Split::kValid},
      {"val", Split::kValid},   {"dev", Split::kValid},      {"validation", Split::kValid},
      {"test", Split::kTest},   {"testing", Split::kTest},   {"validate", Split::kValid},
      {"eval", Split::kValid},  {"holdout", Split::kTest},   {"unassigned", kNoSplit},
      {"none", kNoSplit}};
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
