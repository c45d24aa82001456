// A model's state in its run's files. Saving and loading are collective. What any number of ranks
// saved, any other number can load.
#pragma once

#include <charconv>

#include "training/model/model.h"
#include "training/serve/run_folder.h"

namespace sparseloom::training {

/// What to save, and where.
struct Saving {
  std::filesystem::path path;
  /// Where the file that is replaced goes, if it is kept.
  std::filesystem::path previous;
  bool with_slots;
  int64_t step;
  Metadata metadata;
};

/// Throws, and changes no file, if the state is not finite.
void save_state(const RunFolder& folder, const Model& model, Saving saving);
/// Returns the file, for its metadata.
std::unique_ptr<TensorFile> load_state(const RunFolder& folder, const std::filesystem::path& path,
                                       Model& model, bool with_slots);

void save_weights(const RunFolder& folder, const Model& model, int64_t epoch, int64_t step);
/// Not collective. Throws if they could not be loaded.
void verify_weights(const RunFolder& folder);
/// Returns the epoch that they are from.
int64_t load_weights(const RunFolder& folder, Model& model);

/// Text that reads back as the same bits.
std::string exact_text(auto number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

template <typename T>
T read_field(const TensorFile& file, const std::string& key) {
  const std::string& text = file.metadata(key);
  T number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() ||
      (std::is_integral_v<T> && (number < 0 || number > T(int64_t{1} << 60)))) {
    throw DamagedFile(file.path(), concat("its ", key, " is ", quote(text)));
  }
  return number;
}

}  // namespace sparseloom::training
