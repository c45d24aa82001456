#include "training/init/roles.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "training/data/labels.h"
#include "training/data/statistics.h"
#include "training/data/values/quantities.h"
#include "training/io/values/number.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

using Words = std::set<std::string>;

const Words kIdWords = {"id",       "ids",     "uid",   "uuid",  "guid",     "key",     "code",
                        "zip",      "zipcode", "sku",   "isbn",  "postcode", "user",    "item",
                        "customer", "product", "movie", "store", "category", "userid",  "itemid",
                        "movieid",  "hash",    "type",  "shop",  "campaign", "account", "idx"};
const Words kTimeWords = {"time",  "timestamp",  "date",      "datetime", "ts", "at",
                          "epoch", "day",        "created",   "when",     "on", "dt",
                          "t",     "timestamps", "eventtime", "unixtime"};
const Words kClassWords = {"class", "category", "type", "digit", "cluster", "topic", "id"};
const Words kAmountWords = {"rating", "ratings", "score", "stars", "count", "quality", "quantity"};

/// "id" for "user_id", "User ID" and "userId".
std::string last_word(std::string_view name) {
  const auto is_lower = [](char c) { return c >= 'a' && c <= 'z'; };
  const auto is_upper = [](char c) { return c >= 'A' && c <= 'Z'; };
  size_t start = name.size();
  while (start > 0 && (is_lower(name[start - 1]) || is_upper(name[start - 1])) &&
         !(start < name.size() && is_upper(name[start]) && is_lower(name[start - 1]))) {
    --start;
  }
  return lower_case(name.substr(start));
}

bool all_whole(const std::vector<double>& numbers) {
  return std::ranges::all_of(numbers, [](double number) { return number == std::floor(number); });
}

/// The label changes smoothly along a quantity. Along ids it jumps, by more than chance explains,
/// and as far between neighbours as between any two.
bool label_jumps(const ColumnProfile& column, const std::vector<double>& numbers,
                 const LabelRole& label) {
  struct Group {
    Moments labels;
    double size = 0;
  };
  std::map<double, Group> groups;
  for (const auto& [key, value] : by_key(column, numbers, label)) {
    groups[key].labels.add(value);
    ++groups[key].size;
  }
  double within = 0, freedom = 0, total = 0, largest = 0, jumps = 0, chance = 0;
  Moments means;
  const Group* previous = nullptr;
  for (const auto& [key, group] : groups) {
    within += group.size * std::pow(group.labels.stddev(), 2);
    freedom += group.size - 1;
    total += group.size;
    largest = std::max(largest, group.size);
    means.add(group.labels.mean());
    if (previous != nullptr) {
      jumps += std::pow(group.labels.mean() - previous->labels.mean(), 2);
      chance += 1 / group.size + 1 / previous->size;
    }
    previous = &group;
  }
  const auto count = static_cast<double>(groups.size());
  return count >= 30 && freedom >= 2 * count && largest < total / 2 &&
         jumps > (1.2 + 8 / std::sqrt(count)) * chance * within / freedom &&
         jumps / count > std::pow(means.stddev(), 2);
}

bool spelled_as_ids(const ColumnProfile& column) {
  const auto has_leading_zero = [](auto text) { return text.size() > 1 && text[0] == '0'; };
  return column.share(is_integer) == 1 &&
         (column.share(has_leading_zero) > 0 ||
          column.share([](auto text) { return text.size() > 15; }) > 0.5);
}

bool is_heavy_tailed(const ColumnProfile& column, const std::vector<double>& numbers) {
  Moments moments;
  double largest = 0;
  for (const int32_t index : column.sample) {
    if (index >= 0) {
      moments.add(numbers[index]);
      largest = std::max(largest, numbers[index]);
    }
  }
  return column.values.size() > 2 && largest > 10 &&
         largest - moments.mean() > 6 * moments.stddev();
}

ColumnRole left_out(std::string reason) { return {ColumnRole::kLeftOut, std::move(reason)}; }

ColumnRole id_role(bool unique) {
  return unique ? left_out("it identifies the row") : ColumnRole{ColumnRole::kId};
}

/// Unix times, or digits like 20240131, under a name that says so.
bool are_dates(const ColumnProfile& column, const std::vector<double>& numbers) {
  const std::string name = lower_case(column.name);
  const bool is_named = is_named_as_time(column.name) || name.find("time") != name.npos ||
                        name.find("date") != name.npos;
  std::vector<Stamp> stamps(numbers.size());
  std::ranges::transform(numbers, stamps.begin(), [](Ticks number) { return number; });
  const NumberDates dates(stamps, Notation::kNone);
  const auto is_date = [&](double number) { return moment_of(number, dates.notation_of(number)); };
  // Dates of birth in milliseconds are negative, and any large amount is a date in seconds.
  const double least_share = dates.usual() > Notation::kUnixSeconds ? 0.2 : 1;
  return is_named && dates.usual() != Notation::kDays && dates.likely_share() >= least_share &&
         std::ranges::all_of(numbers,
                             [&](double n) { return is_date(n) && (n != 0 || least_share < 1); });
}

ColumnRole numeric_role(const ColumnProfile& column, const LabelRole& label, bool unique) {
  const std::vector<double> numbers = numbers_of(column);
  if (are_dates(column, numbers)) {
    return {ColumnRole::kDate};
  }
  if (all_whole(numbers) && column.share([](auto text) { return parse_yes_no(text); }) < 1) {
    const auto [least, most] = std::ranges::minmax(numbers);
    const bool counts_rows = unique && most - least < 1.1 * column.values.size();
    if (counts_rows || is_named_as_ids(column.name) || spelled_as_ids(column) ||
        label_jumps(column, numbers, label)) {
      return id_role(unique);
    }
  }
  return {.kind = ColumnRole::kNumber, .heavy_tailed = is_heavy_tailed(column, numbers)};
}

/// A separator makes a bag if the parts recur in other combinations.
std::string bag_separator(const ColumnProfile& column) {
  for (const std::string_view separator : {"|", ";", ",", " "}) {
    Vocabulary parts;
    int64_t total = 0;
    const double share = column.share([&](std::string_view text) {
      for_each_part(text, separator, [&](std::string_view part) {
        parts.add(part);
        ++total;
      });
      return text.find(separator) != std::string_view::npos;
    });
    if (share >= 0.05 && (separator == "|" || (share >= 0.3 && total >= 3 * parts.size()))) {
      return std::string(separator);
    }
  }
  return "";
}

ColumnRole bracketed_role(const ColumnProfile& column) {
  const auto has_commas = [](std::string_view text) { return separator_in_brackets(text) == ","; };
  return {.kind = ColumnRole::kBag,
          .separator = column.share(has_commas) > 0 ? "," : " ",
          .brackets = true};
}

/// Lists of floats, or of only 0 and 1, are vectors, whose elements would make useless ids.
ColumnRole unless_vectors(const ColumnProfile& column, ColumnRole role) {
  constexpr double kLargestUnscaled = 10;
  int64_t elements = 0, fractions = 0, flags = 0, texts = 0;
  double largest = 0;
  std::set<int64_t> lengths;
  const auto count = [&](std::string_view element) {
    if (element.empty() && !column.is_list) {
      return;
    }
    const std::optional<double> number = parse_number(element, false);
    if (role.brackets && (element == "..." || element.starts_with("np.float"))) {
      role.doubt =
          concat(quote(column.name), " holds arrays as NumPy shows them, with ", quote(element),
                 ", and would be read as ids; save it as Parquet, or ", "each array's tolist()");
    }
    ++elements;
    texts += number || MissingValues::usual().contains(element) ? 0 : 1;
    fractions += number && (column.is_list ? *number != std::floor(*number)
                                           : element.find('.') != element.npos)
                     ? 1
                     : 0;
    flags += number == 0 || number == 1 ? 1 : 0;
    largest = std::fmax(largest, std::abs(number.value_or(0)));
  };
  for (int32_t i = 0; i < column.values.size(); ++i) {
    const int64_t before = elements;
    for_each_element(column.values[i], role, count);
    lengths.insert(elements - before);
  }
  lengths.erase(0);
  const bool has_floats = column.has_float_elements || fractions > elements / 2;
  if (texts == 0 && lengths.size() == 1 &&
      (has_floats || (flags == elements && *lengths.begin() > 2))) {
    role.kind = ColumnRole::kVector;
    role.length = *lengths.begin();
    role.is_large = largest > kLargestUnscaled;
    return role;
  }
  return fractions > elements * 9 / 10 ? left_out("it holds lists of fractions, of several lengths")
                                       : role;
}

/// A column that would be numbers, but for more texts than `find_strays` takes.
ColumnRole mixed_role(const ColumnProfile& column, bool unique) {
  int32_t text = 0;
  while (is_number(column.values[text])) {
    ++text;
  }
  const std::string fault = column.describe(text) + " is not a number";
  const std::string advice =
      "; if such texts mean no value, run init again with "
      R"(--set 'data.missing_in={"COLUMN": ["TEXT", "TEXT"]}')";
  if (column.share([](auto text) { return is_number(text) && !is_integer(text); }) > 0.5) {
    return {.kind = ColumnRole::kId,
            .doubt = fault + ", so the column would be read as ids" + advice};
  }
  if (unique) {
    return left_out(fault + advice);
  }
  note(fault + ", so the column is read as ids" + advice);
  return {ColumnRole::kId};
}

}  // namespace

bool is_named_as_ids(std::string_view name) {
  const std::string word = last_word(name);
  name.remove_suffix(word.size());
  // "views_per_item" is a quantity.
  return kIdWords.contains(word) &&
         last_word(name.substr(0, name.find_last_not_of("_- ") + 1)) != "per";
}

bool is_named_as_time(std::string_view name) { return kTimeWords.contains(last_word(name)); }

std::vector<double> numbers_of(const ColumnProfile& column) {
  const bool comma = column.share([](auto text) { return parse_number(text, true); }) >
                     column.share([](auto text) { return parse_number(text, false); });
  std::vector<double> numbers(column.values.size());
  for (int32_t i = 0; i < column.values.size(); ++i) {
    numbers[i] = parse_number(column.values[i], comma).value_or(NAN);
  }
  return numbers;
}

KeyedLabels by_key(const ColumnProfile& column, const std::vector<double>& keys,
                   const LabelRole& label) {
  KeyedLabels pairs;
  for (size_t row = 0; row < column.sample.size(); ++row) {
    const int32_t index = column.sample[row];
    if (index != ColumnProfile::kUncounted && !std::isnan(label.sample[row])) {
      const double key = index == ColumnProfile::kMissing ? -INFINITY
                         : keys.empty()                   ? index
                                                          : keys[index];
      pairs.emplace_back(key, label.sample[row]);
    }
  }
  std::ranges::stable_sort(pairs, {}, &std::pair<double, double>::first);
  return pairs;
}

LabelRole label_role(const ColumnProfile& column, bool grades) {
  const std::string name = quote(column.name);
  std::vector<double> values(column.values.size());
  const auto number_classes = [&](Task task) {
    ClassFinder finder(task);
    for (int32_t i = 0; i < column.values.size(); ++i) {
      values[i] = finder.add(column.values[i]);
    }
    return finder.classes();
  };
  Vocabulary classes = number_classes(Task::kBinary);
  if (classes.size() > 2) {
    classes = number_classes(Task::kMulticlass);
  }
  if (classes.size() < 2 || column.is_list) {
    throw UserError("--label: ", name,
                    column.is_list ? " holds lists" : " has fewer than two values");
  }
  LabelRole label{classes.size() == 2 ? Task::kBinary : Task::kMulticlass, classes.size()};
  const double numeric =
      column.share([](auto text) { return has_digits(text) && is_number(text); });
  if (classes.size() > 2 && (numeric == 1 || (numeric > 0.9 && classes.size() > 20))) {
    // Whole numbers are classes by their name, or when they count up from zero.
    const std::vector<double> numbers = numbers_of(column);
    const auto [least, most] = std::ranges::minmax(numbers);
    const std::string word = last_word(column.name);
    const bool enumerated = least == 0 && most == classes.size() - 1 && classes.size() <= 20;
    const bool named = kClassWords.contains(word) || (word == "label" && classes.size() <= 100);
    const bool has_fractions =
        std::ranges::any_of(numbers, [](double number) { return number - std::floor(number) > 0; });
    if (has_fractions ||
        (numeric == 1 && (grades || kAmountWords.contains(word) || !(enumerated || named)))) {
      label.task = Task::kRegression;
      values = numbers;
    }
  }
  if (label.task == Task::kMulticlass &&
      classes.size() > std::max<int64_t>(20, column.counted / 2)) {
    throw UserError("--label: ", name, " is neither numbers nor classes: it has ", classes.size(),
                    " values in ", column.counted, " rows");
  }
  for (const int32_t index : column.sample) {
    label.sample.push_back(index < 0 ? NAN : values[index]);
  }
  return label;
}

ColumnRole column_role(const ColumnProfile& column, const LabelRole& label, int64_t rows) {
  if (column.values.size() + column.missing_spellings.size() < 2) {
    return left_out(column.missing == rows ? "it is empty" : "it is constant");
  }
  if (column.values.size() == 0) {
    return {ColumnRole::kId};
  }
  if (column.is_list) {
    return unless_vectors(column, {ColumnRole::kBag});
  }
  const bool unique =
      column.values.size() >= 0.98 * static_cast<double>(column.counted) && column.counted >= 10;
  const double numeric = column.share(is_number);
  if (numeric == 1) {
    return numeric_role(column, label, unique);
  }
  if (numeric == 0 &&
      column.share([](auto text) { return could_be(Quantity::kDate, text); }) == 1) {
    return {ColumnRole::kDate};
  }
  if (numeric > 0.9 && !is_named_as_ids(column.name)) {
    return mixed_role(column, unique);
  }
  // Braces with nothing to part are those of a GUID.
  const auto is_list = [](auto text) { return text[0] == '[' || text.find(',') != text.npos; };
  if (column.share(is_bracketed) == 1 && column.share(is_list) > 0) {
    return unless_vectors(column, bracketed_role(column));
  }
  for (const char* separator : {"|", ";", ",", " "}) {
    if (column.values[0].find(separator) != std::string_view::npos) {
      ColumnRole role = unless_vectors(column, {.kind = ColumnRole::kBag, .separator = separator});
      if (role.kind == ColumnRole::kVector) {
        return role;
      }
    }
  }
  if (std::string separator = bag_separator(column); !separator.empty()) {
    return {.kind = ColumnRole::kBag, .separator = std::move(separator)};
  }
  return id_role(unique);
}

}  // namespace sparseloom::training
