#include "training/data/values/spelling.h"

#include <algorithm>

#include "training/io/values/words.h"

namespace sparseloom::training {

MissingValues::MissingValues(std::vector<std::string> spellings, bool is_literal)
    : spellings_(std::move(spellings)), is_literal_(is_literal) {
  for (std::string& spelling : spellings_) {
    spelling.resize(is_literal ? spelling.size() : without_zero_fraction(spelling).size());
    first_bytes_[static_cast<unsigned char>(spelling[0])] = true;
    lists_values_ |= has_digits(spelling) || spelling.ends_with("inf") || spelling == "true" ||
                     spelling == "false";
  }
}

MissingValues MissingValues::usual() {
  return MissingValues(
      {"NA",   "N/A",  "n/a",    "n.a.", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL",
       "null", "Null", "(null)", "None", "\\N",  "?",    "-",   "--",  "–",   "—"},
      /*is_literal=*/true);
}

bool MissingValues::is_listed(std::string_view text) const {
  return std::ranges::find(spellings_, is_literal_ ? text : without_zero_fraction(text)) !=
         spellings_.end();
}

}  // namespace sparseloom::training
