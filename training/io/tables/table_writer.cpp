#include "training/io/tables/table_writer.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "training/config/error.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

class DelimitedFormat : public TableFormat {
 public:
  DelimitedFormat(const Draft& draft, char separator, const std::vector<OutputColumn>& layout)
      : file_(draft.create()), separator_(separator) {
    for (const OutputColumn& column : layout) {
      for (int64_t i = 0; i < std::max<int64_t>(column.width, 1); ++i) {
        put(column.width > 0 ? concat(column.name, "_", i) : column.name);
      }
    }
    text_.back() = '\n';
  }

  void write(const std::vector<OutputColumn>& columns) override {
    for (int64_t row = 0; row < columns[0].rows(); ++row) {
      for (const OutputColumn& column : columns) {
        const int64_t width = std::max<int64_t>(column.width, 1);
        for (int64_t i = row * width; i < (row + 1) * width; ++i) {
          std::visit([&](const auto& cells) { put(cells[i]); }, column.cells);
        }
      }
      text_.back() = '\n';
    }
    close();
  }

  void close() override {
    file_.write(text_);
    text_.clear();
  }

 private:
  void put(const std::string& cell) {
    const bool needs_quotes =
        cell.find_first_of({separator_, '"', '\n', '\r'}) != std::string::npos;
    text_ += needs_quotes ? "\"" : "";
    text_ += looks_like_formula(cell) ? "'" : "";
    for (const char c : cell) {
      text_.append(c == '"' ? 2 : 1, c);
    }
    text_ += needs_quotes ? "\"" : "";
    text_ += separator_;
  }

  void put(auto number) {
    std::array<char, 32> digits{};
    text_.append(digits.data(),
                 std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr);
    text_ += separator_;
  }

  File file_;
  char separator_;
  std::string text_;
};

class MemoryFormat : public TableFormat {
 public:
  MemoryFormat(std::vector<OutputColumn>& all, const std::vector<OutputColumn>& layout)
      : all_(all) {
    for (OutputColumn& column : all_ = layout) {
      std::visit([](auto& cells) { cells.clear(); }, column.cells);
    }
  }

  void write(const std::vector<OutputColumn>& columns) override {
    for (size_t i = 0; i < columns.size(); ++i) {
      const auto append = [&]<typename Some>(Some& cells) {
        const Some& more = std::get<Some>(columns[i].cells);
        cells.insert(cells.end(), more.begin(), more.end());
      };
      std::visit(append, all_[i].cells);
    }
  }

 private:
  std::vector<OutputColumn>& all_;
};

std::filesystem::path writable(const std::string& name) {
  std::filesystem::path path = name == "-" ? "/dev/stdout" : name;
  if (!path.has_filename() || std::filesystem::is_directory(path)) {
    throw UserError("--output: ", quote(name), " must name a file");
  }
  if (path.has_parent_path() && !std::filesystem::is_directory(path.parent_path())) {
    throw UserError("--output: there is no folder ", path.parent_path().string());
  }
  constexpr std::array kOtherFormats = {".gz",    ".zst",    ".bz2",  ".xz",  ".zip", ".json",
                                        ".jsonl", ".ndjson", ".xlsx", ".xls", ".ods", ".feather",
                                        ".arrow", ".orc",    ".pq",   ".npy", ".pkl"};
  if (std::ranges::count(kOtherFormats, lower_case(path.extension().string())) > 0) {
    throw UserError("--output: ", name, " would be plain CSV; end it with .csv, .tsv or .parquet");
  }
  return path;
}

}  // namespace

int64_t OutputColumn::rows() const {
  return std::visit([](const auto& all) { return std::ssize(all); }, cells) /
         std::max<int64_t>(width, 1);
}

TableWriter::TableWriter(const Destination& to, const std::vector<OutputColumn>& layout) {
  if (to.columns != nullptr) {
    format_ = std::make_unique<MemoryFormat>(*to.columns, layout);
    return;
  }
  const Draft& draft = draft_.emplace(writable(to.path));
  const std::string name = lower_case(to.path);
  format_ = name.ends_with(".parquet") ? parquet_format(draft, layout)
                                       : std::make_unique<DelimitedFormat>(
                                             draft, name.ends_with(".tsv") ? '\t' : ',', layout);
}

void TableWriter::commit() {
  format_->close();
  if (draft_) {
    draft_->commit();
  }
}

}  // namespace sparseloom::training
