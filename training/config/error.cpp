#include "training/config/error.h"

#include <algorithm>
#include <cctype>
#include <numeric>

#include "training/config/console.h"

namespace sparseloom::training {
namespace {

constexpr size_t kMaxQuotedBytes = 80;
constexpr size_t kMaxListedChoices = 40;

/// Edit distance that ignores letter case and counts a swap of neighbours as one edit.
size_t edit_distance(std::string_view a, std::string_view b) {
  const auto same = [](unsigned char x, unsigned char y) {
    return std::tolower(x) == std::tolower(y);
  };
  std::vector<size_t> older(b.size() + 1), old(b.size() + 1), row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    older.swap(old);
    old.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + !same(a[i - 1], b[j - 1])});
      if (i > 1 && j > 1 && same(a[i - 1], b[j - 2]) && same(a[i - 2], b[j - 1])) {
        row[j] = std::min(row[j], older[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

void note(const std::string& message) { Console::current().say_once("note: " + message + "\n"); }

std::string quote(std::string_view text) {
  size_t end = std::min(text.size(), kMaxQuotedBytes);
  while (end > 0 && end < text.size() && (text[end] & 0xC0) == 0x80) {
    --end;  // Not in the middle of a UTF-8 character.
  }
  std::string result = "\"";
  for (const unsigned char c : text.substr(0, end)) {
    if (c < 0x20 || c == 0x7F) {
      constexpr std::string_view kDigits = "0123456789abcdef";
      result += {'\\', 'x', kDigits[c >> 4], kDigits[c & 15]};
    } else {
      result += static_cast<char>(c);
    }
  }
  return result + (end < text.size() ? "...\"" : "\"");
}

std::string suggest(std::string_view word, const std::vector<std::string>& choices) {
  word = word.substr(0, kMaxQuotedBytes);
  const std::string* nearest = nullptr;
  size_t least = word.size() / 3 + 2;
  for (const auto& choice : choices) {
    const size_t distance =
        edit_distance(word, std::string_view(choice).substr(0, kMaxQuotedBytes));
    if (distance < least && distance < choice.size()) {
      least = distance;
      nearest = &choice;
    }
  }
  if (nearest != nullptr) {
    return "; did you mean " + quote(*nearest) + "?";
  }
  std::string list;
  for (size_t i = 0; i < std::min(choices.size(), kMaxListedChoices); ++i) {
    list += (i == 0 ? "; the choices are " : ", ") + quote(choices[i]);
  }
  return choices.size() > kMaxListedChoices ? list + ", ..." : list;
}

}  // namespace sparseloom::training
