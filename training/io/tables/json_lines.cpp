// Arrow's JSON reader wants one type for each column and rounds long ids, so this uses SAX events.
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "training/io/tables/formats.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

constexpr size_t kBlockBytes = 1 << 20;

struct Field {
  std::string name;  ///< dotted, inside nested objects
  Cell cell;
  Cell as_text;  ///< with fractions as they are written
  bool is_list = false;
  bool is_flat = true;  ///< false for a list that holds lists or objects
};

/// Flattens the object on one line. A method returns false to stop at an error.
class LineParser final : public nlohmann::json::json_sax_t {
 public:
  /// False, with error(), if the line is not an object. The cells view the arena.
  bool parse(std::string_view line, Arena& arena) {
    arena_ = &arena;
    fields_.clear();
    prefixes_.clear();
    list_depth_ = 0;
    error_ = "is not a JSON object";
    return line.starts_with('{') && nlohmann::json::sax_parse(line, this);
  }

  const std::vector<Field>& fields() const { return fields_; }
  const std::string& error() const { return error_; }

  bool null() override { return add(Cell()); }
  bool boolean(bool value) override { return add(Cell::of_boolean(value)); }
  bool number_integer(int64_t value) override { return add(Cell::of_integer(value)); }
  bool number_unsigned(uint64_t value) override {
    return add(value > INT64_MAX ? kept(std::to_string(value)) : Cell::of_integer(value));
  }
  bool number_float(double value, const std::string& text) override {
    const Cell written = kept(without_zero_fraction(text));
    const bool is_rounded = std::abs(value) >= 0x1p53 && is_integer(written.text());
    return add(is_rounded ? written : Cell::of_real(value), written);
  }
  bool string(std::string& text) override { return add(kept(trim(text))); }
  bool binary(binary_t&) override { return false; }

  bool key(std::string& name) override {
    if (list_depth_ == 0) {
      name_ = prefixes_.back() + name;
    }
    return true;
  }
  bool start_object(size_t) override {
    if (list_depth_ > 0) {
      return start_array(0);
    }
    prefixes_.push_back(prefixes_.empty() ? "" : name_ + ".");
    return check_depth();
  }
  bool end_object() override {
    if (list_depth_ > 0) {
      return end_array();
    }
    prefixes_.pop_back();
    return true;
  }
  bool start_array(size_t) override {
    if (list_depth_++ == 0) {
      fields_.push_back({.name = name_, .is_list = true});
      elements_.clear();
      written_elements_.clear();
    } else {
      fields_.back().is_flat = false;
    }
    return check_depth();
  }
  bool end_array() override {
    if (--list_depth_ == 0 && !elements_.empty()) {
      fields_.back().cell = Cell::of_list(arena_->keep<Cell>(elements_));
      fields_.back().as_text = Cell::of_list(arena_->keep<Cell>(written_elements_));
    }
    return true;
  }
  bool parse_error(size_t position, const std::string&, const nlohmann::json::exception&) override {
    error_ = concat("is not valid JSON at character ", position);
    return false;
  }

 private:
  Cell kept(std::string_view text) { return Cell(arena_->keep(text)); }

  bool add(const Cell& cell) { return add(cell, cell); }
  bool add(const Cell& cell, const Cell& written) {
    if (list_depth_ == 0) {
      fields_.push_back({name_, cell, written});
    } else {
      elements_.push_back(cell);
      written_elements_.push_back(written);
    }
    return true;
  }

  bool check_depth() {
    if (prefixes_.size() + list_depth_ > kMaxDepth) {
      error_ = concat("is nested more than ", kMaxDepth, " levels deep");
      return false;
    }
    return true;
  }

  Arena* arena_ = nullptr;
  std::vector<Field> fields_;
  std::vector<Cell> elements_;
  std::vector<Cell> written_elements_;
  std::vector<std::string> prefixes_;
  std::string name_;
  size_t list_depth_ = 0;
  std::string error_;
};

/// Python writes NaN, which is not JSON, for a missing number.
std::string with_null_for_nan(std::string_view line) {
  std::string result;
  bool in_string = false;
  while (!line.empty()) {
    const bool is_nan = !in_string && line.starts_with("NaN");
    const size_t length = is_nan ? 3 : line[0] == '\\' ? 2 : 1;
    in_string ^= line[0] == '"';
    result += is_nan ? "null" : line.substr(0, length);
    line.remove_prefix(std::min(length, line.size()));
  }
  return result;
}

class JsonLinesReader final : public FileReader {
 public:
  /// The columns are the keys of the file's start, and of as much more as it takes to find those
  /// that are asked for. Writers leave a key out of the rows that have no value for it.
  JsonLinesReader(TextFile text, const FileOptions& options,
                  const std::vector<ColumnRequest>& requests)
      : text_(std::move(text)) {
    for (const ColumnRequest& request : requests) {
      if (request.is_read) {
        unfound_.insert(loose_name(request.name));
      }
    }
    TextFile ahead(text_.name(), options.encoding);
    for (size_t bytes = 0; bytes < kBlockBytes || options.wants_every_name || !unfound_.empty();) {
      const int64_t line = ahead.line();
      const std::optional<std::string_view> row = ahead.next_line();
      if (!row) {
        break;
      }
      bytes += row->size() + 1;
      Arena arena;
      learn_names(parse(*row, line, arena));
    }
  }

  std::vector<std::string> names() const override { return names_; }

  std::optional<Block> next(const std::vector<Wanted>& columns) override {
    const auto arena = std::make_shared<Arena>();
    Block block{.source = {text_.name()}, .storage = arena};
    block.columns.resize(columns.size());
    std::vector<const Field*> row;
    for (size_t bytes = 0; bytes < kBlockBytes;) {
      const int64_t line = text_.line();
      const std::optional<std::string_view> text = text_.next_line();
      if (!text) {
        break;
      }
      if (trim(*text).empty()) {
        continue;
      }
      bytes += text->size() + columns.size();
      block.lines.push_back(line);
      arrange(parse(*text, line, *arena), line, row);
      for (size_t i = 0; i < columns.size(); ++i) {
        if (columns[i].position == kAbsent) {
          continue;
        }
        Cell& cell = block.columns[i].cells.emplace_back();
        if (const Field* field = row[columns[i].position]) {
          if (!field->is_flat) {
            throw UserError(block.source.at(line), ", column ", quote(field->name),
                            ": a list may hold only text and numbers; leave the column out, as "
                            "with init --ignore");
          }
          cell = columns[i].as_text ? field->as_text : field->cell;
          block.columns[i].is_list |= field->is_list;
        }
      }
    }
    return block.size() > 0 ? std::optional(std::move(block)) : std::nullopt;
  }

 private:
  const std::vector<Field>& parse(std::string_view text, int64_t line, Arena& arena) {
    text = trim(text);
    if (!parser_.parse(text.empty() ? "{}" : text, arena) &&
        !parser_.parse(with_null_for_nan(text), arena)) {
      throw UserError(text_.name(), ", line ", line, ": ", quote(text), " ", parser_.error(),
                      "; JSON Lines has one object on each line");
    }
    return parser_.fields();
  }

  /// The position of a key's column. A key that is only spelled another way, as after a change in
  /// the program that writes the log, joins the column, unless a row has both.
  std::optional<size_t> position_of(const std::string& key) const {
    const auto exact = positions_.find(key);
    if (exact != positions_.end()) {
      return exact->second;
    }
    const auto loose = loose_positions_.find(loose_name(key));
    return loose == loose_positions_.end() ? std::nullopt : std::optional(loose->second);
  }

  void learn_names(const std::vector<Field>& fields) {
    for (const Field& field : fields) {
      if (positions_.contains(field.name)) {
        continue;
      }
      std::optional<size_t> position = position_of(field.name);
      if (!position || std::ranges::count(fields, names_[*position], &Field::name) > 0) {
        position = names_.size();
        names_.push_back(field.name);
      }
      positions_.emplace(field.name, *position);
      loose_positions_.emplace(loose_name(field.name), *position);
      unfound_.erase(loose_name(field.name));
    }
  }

  /// Puts each field at the position of its name.
  void arrange(const std::vector<Field>& fields, int64_t line, std::vector<const Field*>& row) {
    row.assign(names_.size(), nullptr);
    for (const Field& field : fields) {
      const std::optional<size_t> position = position_of(field.name);
      if (position && std::exchange(row[*position], &field) != nullptr) {
        throw UserError(text_.name(), ", line ", line, ": duplicate key ", quote(field.name));
      }
    }
  }

  TextFile text_;
  LineParser parser_;
  std::vector<std::string> names_;
  std::map<std::string, size_t> positions_;
  std::map<std::string, size_t> loose_positions_;
  std::set<std::string> unfound_;
};

}  // namespace

std::unique_ptr<FileReader> open_json_lines(TextFile text, const FileOptions& options,
                                            const std::vector<ColumnRequest>& requests) {
  return std::make_unique<JsonLinesReader>(std::move(text), options, requests);
}

}  // namespace sparseloom::training
