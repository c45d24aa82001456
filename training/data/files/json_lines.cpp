// Arrow's JSON reader wants one type for each column and rounds long ids, so this uses SAX events.
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "training/data/files/formats.h"
#include "training/data/values/cell.h"

namespace sparseloom::training {
namespace {

constexpr size_t kBlockBytes = 1 << 20;

struct Field {
  std::string name;  ///< dotted, inside nested objects
  std::string text;
  bool is_list = false;
  bool is_flat = true;  ///< false for a list that holds lists or objects
};

/// Flattens the object on one line. A method returns false to stop at an error.
class LineParser final : public nlohmann::json::json_sax_t {
 public:
  /// False, with error(), if the line is not an object.
  bool parse(std::string_view line) {
    fields_.clear();
    prefixes_.clear();
    list_depth_ = 0;
    error_ = "is not a JSON object";
    return line.starts_with('{') && nlohmann::json::sax_parse(line, this);
  }

  const std::vector<Field>& fields() const { return fields_; }
  const std::string& error() const { return error_; }

  bool null() override { return add(""); }
  bool boolean(bool value) override { return add(value ? "true" : "false"); }
  bool number_integer(int64_t value) override { return add(std::to_string(value)); }
  bool number_unsigned(uint64_t value) override { return add(std::to_string(value)); }
  bool number_float(double, const std::string& text) override {
    return add(without_zero_fraction(text));
  }
  bool string(std::string& text) override { return add(text); }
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
    } else {
      fields_.back().is_flat = false;
    }
    return check_depth();
  }
  bool end_array() override {
    --list_depth_;
    return true;
  }
  bool parse_error(size_t position, const std::string&, const nlohmann::json::exception&) override {
    error_ = concat("is not valid JSON at character ", position);
    return false;
  }

 private:
  bool add(std::string_view text) {
    if (list_depth_ == 0) {
      fields_.push_back({name_, std::string(text)});
    } else {
      fields_.back().text.append(text).append(kListSeparator);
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

  std::vector<Field> fields_;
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
  /// The columns are the keys that occur in the part of the file that has been read so far.
  explicit JsonLinesReader(TextFile text) : text_(std::move(text)) {
    int64_t line = text_.line();
    for_each_part(text_.pending().substr(0, text_.pending().rfind('\n')), "\n",
                  [&](std::string_view row) {
                    for (const Field& field : parse(row, line++)) {
                      if (positions_.try_emplace(field.name, names_.size()).second) {
                        names_.push_back(field.name);
                      }
                    }
                  });
  }

  std::vector<std::string> names() const override { return names_; }

  std::optional<Block> next(const std::vector<int>& positions) override {
    const auto stores = std::make_shared<std::vector<CellStore>>(positions.size());
    Block block{.source = {text_.name()}, .storage = stores};
    block.columns.resize(positions.size());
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
      bytes += text->size() + positions.size();
      block.lines.push_back(line);
      arrange(parse(*text, line), line, row);
      for (size_t i = 0; i < positions.size(); ++i) {
        if (positions[i] == kAbsent) {
          continue;
        }
        if (const Field* field = row[positions[i]]) {
          if (!field->is_flat) {
            throw UserError(block.source.at(line), ", column ", quote(field->name),
                            ": a list may hold only text and numbers; leave the column out, as "
                            "with init --ignore");
          }
          (*stores)[i].text += field->text;
          block.columns[i].is_list |= field->is_list;
        }
        (*stores)[i].end_cell();
      }
    }
    for (size_t i = 0; i < positions.size(); ++i) {
      block.columns[i].cells = (*stores)[i].cells();
    }
    return block.size() > 0 ? std::optional(std::move(block)) : std::nullopt;
  }

 private:
  const std::vector<Field>& parse(std::string_view text, int64_t line) {
    text = trim(text);
    if (!parser_.parse(text.empty() ? "{}" : text) && !parser_.parse(with_null_for_nan(text))) {
      throw UserError(text_.name(), ", line ", line, ": ", quote(text), " ", parser_.error(),
                      "; JSON Lines has one object on each line");
    }
    return parser_.fields();
  }

  /// Puts each field at the position of its name.
  void arrange(const std::vector<Field>& fields, int64_t line, std::vector<const Field*>& row) {
    row.assign(names_.size(), nullptr);
    for (const Field& field : fields) {
      const auto found = positions_.find(field.name);
      if (found == positions_.end()) {
        if (!field.text.empty() && !std::exchange(has_noted_late_key_, true)) {
          note(concat(text_.name(), ", line ", line, ": the key ", quote(field.name),
                      " is not read, nor any other that is absent from the file's first MiB"));
        }
      } else if (std::exchange(row[found->second], &field) != nullptr) {
        throw UserError(text_.name(), ", line ", line, ": duplicate key ", quote(field.name));
      }
    }
  }

  TextFile text_;
  LineParser parser_;
  std::vector<std::string> names_;
  std::map<std::string, size_t> positions_;
  bool has_noted_late_key_ = false;
};

}  // namespace

std::unique_ptr<FileReader> open_json_lines(TextFile text) {
  return std::make_unique<JsonLinesReader>(std::move(text));
}

}  // namespace sparseloom::training
