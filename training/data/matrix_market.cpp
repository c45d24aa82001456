#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "training/data/graph.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

class MatrixMarketReader {
 public:
  explicit MatrixMarketReader(TextFile text) : text_(std::move(text)) {}

  void read(int32_t nodes, Edges& edges) {
    read_banner();
    if (!next_words() || words_.size() != 3) {
      fail("expected the numbers of rows, columns and entries");
    }
    if (integer(0) != nodes || integer(1) != nodes) {
      fail("the matrix is ", integer(0), " x ", integer(1), ", but the data has ", nodes, " nodes");
    }
    const int64_t expected = integer(2);
    int64_t found = 0;
    for (; next_words(); ++found) {
      if (found == expected) {
        fail("there are more than the ", expected, " entries that the header announces");
      }
      read_entry(nodes, edges);
    }
    if (found != expected) {
      fail("the file ends after ", found, " of ", expected, " entries");
    }
  }

 private:
  void read_banner() {
    if (!next_words(/*skip_comments=*/false) || words_.size() != 5 ||
        lower_case(words_[0]) != "%%matrixmarket") {
      fail("expected a header such as \"%%MatrixMarket matrix coordinate real general\"");
    }
    choice(1, {"matrix"});
    choice(2, {"coordinate"});
    has_values_ = choice(3, {"real", "double", "integer", "pattern"}) != "pattern";
    const std::string symmetry = choice(4, {"general", "symmetric", "skew-symmetric"});
    mirror_ = symmetry == "general" ? 0.0F : symmetry == "symmetric" ? 1.0F : -1.0F;
  }

  void read_entry(int32_t nodes, Edges& edges) const {
    if (words_.size() != (has_values_ ? 3 : 2)) {
      fail(has_values_ ? "expected a row, a column and a value" : "expected a row and a column");
    }
    const int32_t row = node(0, nodes);
    const int32_t column = node(1, nodes);
    const double value = has_values_ ? parse<double>(2, "a number") : 1;
    if (!std::isfinite(value) || std::abs(value) > std::numeric_limits<float>::max()) {
      fail(quote(words_[2]), " is not a finite float32 number");
    }
    const auto add = [&](int32_t source, int32_t target, float weight) {
      edges.sources.push_back(source);
      edges.targets.push_back(target);
      edges.weights.push_back(weight);
    };
    add(column, row, static_cast<float>(value));
    if (mirror_ != 0 && row != column) {
      add(row, column, mirror_ * static_cast<float>(value));
    }
  }

  /// Splits the next line that is not blank.
  bool next_words(bool skip_comments = true) {
    while (const std::optional<std::string_view> line = text_.next_line()) {
      words_.clear();
      for (std::string_view rest = trim(*line); !rest.empty() && words_.size() <= 5;) {
        words_.push_back(rest.substr(0, rest.find_first_of(" \t")));
        rest = trim(rest.substr(words_.back().size()));
      }
      if (!words_.empty() && !(skip_comments && words_[0].starts_with('%'))) {
        return true;
      }
    }
    return false;
  }

  std::string choice(size_t word, const std::vector<std::string>& choices) const {
    std::string value = lower_case(words_[word]);
    if (std::ranges::count(choices, value) == 0) {
      fail(quote(value), " is not supported", suggest(value, choices));
    }
    return value;
  }

  template <typename T>
  T parse(size_t word, const char* what) const {
    const std::string_view text = words_[word].substr(words_[word].starts_with('+') ? 1 : 0);
    T value = 0;
    const auto parsed = std::from_chars(text.data(), text.data() + text.size(), value);
    if (parsed.ec != std::errc() || parsed.ptr != text.data() + text.size()) {
      fail(quote(words_[word]), " is not ", what);
    }
    return value;
  }

  int64_t integer(size_t word) const { return parse<int64_t>(word, "a whole number"); }

  int32_t node(size_t word, int32_t nodes) const {
    const int64_t index = integer(word);
    if (index < 1 || index > nodes) {
      fail(index, " is an unknown node; they are numbered from 1 to ", nodes);
    }
    return static_cast<int32_t>(index - 1);
  }

  template <typename... Parts>
  [[noreturn]] void fail(const Parts&... message) const {
    throw UserError(text_.name(), ", line ", std::max<int64_t>(text_.line() - 1, 1), ": ",
                    message...);
  }

  TextFile text_;
  std::vector<std::string_view> words_;
  bool has_values_ = false;
  float mirror_ = 0;  ///< the factor of the entry across the diagonal
};

}  // namespace

void read_matrix_market(TextFile text, int32_t nodes, Edges& edges) {
  MatrixMarketReader(std::move(text)).read(nodes, edges);
}

}  // namespace sparseloom::training
