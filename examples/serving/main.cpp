// Prints a run's prediction for one row:  serving runs/model user_id=7 movie_id=42 age=30
//
// Any Arrow library can export rows. This program has none, so it fills in the structs itself.
#include <sparseloom/run.h>

#include <array>
#include <deque>
#include <iostream>
#include <string_view>
#include <vector>

namespace {

/// One row of texts, which this object keeps alive.
class Row {
 public:
  void add(std::string_view name, std::string_view value) {
    Column& column = columns_.emplace_back(std::string(name), std::string(value));
    column.offsets = {0, static_cast<int32_t>(value.size())};
    column.buffers = {nullptr, column.offsets.data(), column.value.data()};
    column.schema = {.format = "u", .name = column.name.c_str(), .release = mark_released};
    column.array = {
        .length = 1, .n_buffers = 3, .buffers = column.buffers.data(), .release = mark_released};
    schemas_.push_back(&column.schema);
    arrays_.push_back(&column.array);
  }

  sparseloom::ArrowRows exported() {
    const int64_t count = std::ssize(columns_);
    schema_ = {
        .format = "+s", .n_children = count, .children = schemas_.data(), .release = mark_released};
    array_ = {.length = 1,
              .n_buffers = 1,
              .n_children = count,
              .buffers = &no_nulls_,
              .children = arrays_.data(),
              .release = mark_released};
    return {&schema_, &array_};
  }

 private:
  struct Column {
    std::string name;
    std::string value;
    std::array<int32_t, 2> offsets{};
    std::array<const void*, 3> buffers{};
    ArrowSchema schema{};
    ArrowArray array{};
  };

  template <typename Part>
  static void mark_released(Part* part) {
    part->release = nullptr;
  }

  std::deque<Column> columns_;
  std::vector<ArrowSchema*> schemas_;
  std::vector<ArrowArray*> arrays_;
  const void* no_nulls_ = nullptr;
  ArrowSchema schema_{};
  ArrowArray array_{};
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::cerr << "usage: serving RUN COLUMN=VALUE...\n";
    return 2;
  }
  const sparseloom::Run run(argv[1]);
  Row row;
  for (const std::string_view cell : std::vector<std::string_view>(argv + 2, argv + argc)) {
    row.add(cell.substr(0, cell.find('=')), cell.substr(cell.find('=') + 1));
  }

  ArrowSchema schema{};
  ArrowArray result{};
  run.predict(row.exported(), {&schema, &result});
  const bool is_float = std::string_view(schema.children[0]->format) == "f";
  if (is_float) {
    std::cout << *static_cast<const float*>(result.children[0]->buffers[1]) << "\n";
  } else {
    std::cerr << "this example prints only probabilities and other float32 predictions\n";
  }
  result.release(&result);
  schema.release(&schema);
  return is_float ? 0 : 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
