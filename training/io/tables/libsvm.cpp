// LIBSVM's "LABEL INDEX:VALUE ..." and libffm's "LABEL FIELD:INDEX:VALUE ...". A column is known by
// its name alone, so it means the same in a file that never mentions it.
#include <algorithm>
#include <map>
#include <regex>
#include <set>

#include "training/io/tables/formats.h"
#include "training/io/values/number.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

constexpr size_t kTermsInABlock = 1 << 18;
/// With more, LIBSVM's indices are one bag.
constexpr size_t kMostNumbers = 200;

struct Term {
  std::string_view field;  ///< empty in LIBSVM
  std::string_view index;
  double value = 0;
};

struct Line {
  std::string_view label;  ///< empty for a blank line, or a row without one
  std::string_view query;
  std::vector<Term> terms;

  bool is_blank() const { return label.empty() && terms.empty(); }
};

/// Returns the first word that does not fit, if there is one.
std::string_view parse_line(std::string_view text, Line& line) {
  line.label = line.query = {};
  line.terms.clear();
  text = text.substr(0, text.find('#'));
  for (bool is_first = true; !(text = trim(text)).empty(); is_first = false) {
    const std::string_view word = text.substr(0, text.find_first_of(" \t"));
    text.remove_prefix(word.size());
    const size_t first = word.find(':'), last = word.rfind(':');
    if (first == word.npos && is_first && parse_number(word, false)) {
      line.label = word.substr(word.starts_with('+') ? 1 : 0);
    } else if (word.starts_with("qid:")) {
      line.query = word.substr(4);
    } else {
      const bool has_field = first != last;
      const std::optional<double> value = parse_number(word.substr(last + 1), false);
      const Term term{word.substr(0, has_field ? first : 0),
                      has_field ? word.substr(first + 1, last - first - 1) : word.substr(0, first),
                      value.value_or(0)};
      if (first == word.npos || !value || !is_integer(term.index) ||
          (has_field && !is_integer(term.field))) {
        return word;
      }
      line.terms.push_back(term);
    }
  }
  return {};
}

class LibsvmReader final : public FileReader {
 public:
  LibsvmReader(TextFile text, const FileOptions& options,
               const std::vector<ColumnRequest>& requests)
      : text_(std::move(text)) {
    add("label");
    if (text_.pending().find("qid:") != std::string_view::npos) {
      add("qid");
    }
    if (options.wants_every_name) {
      add_telling_columns(TextFile(text_.name(), options.encoding));
    }
    for (const ColumnRequest& request : requests) {
      if (request.name != "qid") {
        add(request.name);
      }
    }
  }

  std::vector<std::string> names() const override { return names_; }

  std::optional<Block> next(const std::vector<Wanted>& wanted) override {
    const auto arena = std::make_shared<Arena>();
    Block block{.source = {text_.name()},
                .columns = std::vector<CellColumn>(wanted.size()),
                .storage = arena};
    for (size_t cells = 0; cells < kTermsInABlock && read_line(text_);
         cells += wanted.size() + line_.terms.size()) {
      block.lines.push_back(line_number_);
      std::ranges::stable_sort(line_.terms, {}, &Term::field);
      for (size_t i = 0; i < wanted.size(); ++i) {
        if (wanted[i].position != kAbsent) {
          const Meaning& meaning = meanings_[wanted[i].position];
          block.columns[i].is_list = meaning.kind == kIndices || meaning.kind == kValues;
          block.columns[i].cells.push_back(cell_of(meaning, *arena));
        }
      }
    }
    return block.size() > 0 ? std::optional(std::move(block)) : std::nullopt;
  }

 private:
  enum Kind { kLabel, kQuery, kIndices, kValues, kSum };
  struct Meaning {
    Kind kind;
    std::string field = {};
    std::string index = {};  ///< empty for all of the field's
  };

  void add(const std::string& name) {
    static const std::regex kName(
        R"(label|qid|feature_(\d{1,18})|(?:features|field_(\d{1,18}))(_values?)?)");
    std::smatch parts;
    if (name.size() < 64 && std::regex_match(name, parts, kName) &&
        std::ranges::count(names_, name) == 0) {
      const Kind kind = name == "label"                            ? kLabel
                        : name == "qid"                            ? kQuery
                        : parts[1].matched || parts[3] == "_value" ? kSum
                        : parts[3].matched                         ? kValues
                                                                   : kIndices;
      names_.push_back(name);
      meanings_.push_back({kind, parts[2], parts[1]});
    }
  }

  /// A field with one index is a number, and values that are all 1 say nothing.
  void add_telling_columns(TextFile text) {
    struct Seen {
      std::set<std::pair<size_t, std::string>> indices;
      bool has_values = false;
    };
    std::map<std::pair<size_t, std::string>, Seen> fields;
    while (read_line(text) && fields.size() <= kMaxColumns) {
      for (const Term& term : line_.terms) {
        Seen& seen = fields[{term.field.size(), std::string(term.field)}];
        seen.has_values |= term.value != 1;
        if (seen.indices.size() <= (term.field.empty() ? kMostNumbers : 1)) {
          seen.indices.emplace(term.index.size(), term.index);
        }
      }
    }
    for (const auto& [field, seen] : fields) {
      const std::string name = field.second.empty() ? "features" : "field_" + field.second;
      if (field.second.empty() && seen.indices.size() <= kMostNumbers) {
        for (const auto& index : seen.indices) {
          add("feature_" + index.second);
        }
      } else if (seen.indices.size() == 1) {
        add(name + "_value");
      } else {
        add(name);
        add(seen.has_values ? name + "_values" : name);
      }
    }
  }

  bool read_line(TextFile& text) {
    do {
      line_number_ = text.line();
      const std::optional<std::string_view> row = text.next_line();
      if (!row) {
        return false;
      }
      if (const std::string_view word = parse_line(*row, line_); !word.empty()) {
        throw UserError(
            text.name(), ", line ", line_number_, ": ", quote(word),
            " is neither INDEX:VALUE nor FIELD:INDEX:VALUE, in a file that starts with those");
      }
    } while (line_.is_blank());
    return true;
  }

  Cell cell_of(const Meaning& meaning, Arena& arena) {
    if (meaning.kind == kLabel || meaning.kind == kQuery) {
      return Cell(arena.keep(meaning.kind == kLabel ? line_.label : line_.query));
    }
    double sum = 0;
    elements_.clear();
    for (const Term& term :
         std::ranges::equal_range(line_.terms, std::string_view(meaning.field), {}, &Term::field)) {
      if (meaning.kind == kSum) {
        sum += meaning.index.empty() || meaning.index == term.index ? term.value : 0;
      } else if (term.value != 0) {
        elements_.push_back(meaning.kind == kValues ? Cell::of_real(term.value)
                                                    : Cell(arena.keep(term.index)));
      }
    }
    return meaning.kind == kSum ? Cell::of_real(sum)
           : elements_.empty()  ? Cell()
                                : Cell::of_list(arena.keep<Cell>(elements_));
  }

  TextFile text_;
  std::vector<std::string> names_;
  std::vector<Meaning> meanings_;
  Line line_;
  int64_t line_number_ = 0;
  std::vector<Cell> elements_;
};

}  // namespace

bool is_libsvm(std::string_view start) {
  // Rows of zeros have only a label.
  for (Line line; !start.empty();) {
    const size_t end = std::min(start.find('\n'), start.size() - 1) + 1;
    if (!parse_line(start.substr(0, end), line).empty()) {
      return false;
    }
    if (!line.terms.empty()) {
      return true;
    }
    start.remove_prefix(end);
  }
  return false;
}

std::unique_ptr<FileReader> open_libsvm(TextFile text, const FileOptions& options,
                                        const std::vector<ColumnRequest>& requests) {
  return std::make_unique<LibsvmReader>(std::move(text), options, requests);
}

}  // namespace sparseloom::training
