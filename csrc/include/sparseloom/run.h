// A trained run, served inside your process. Link to `sparseloom::run`; it needs no header of torch
// or of Arrow.
#pragma once

#include <sparseloom/detail/arrow_abi.h>
#include <sparseloom/detail/macros.h>

#include <filesystem>
#include <memory>
#include <string>

namespace SPARSELOOM_API sparseloom {

/// A record batch in Arrow's C data interface: an array of structs, with its schema.
struct ArrowRows {
  ArrowSchema* schema = nullptr;
  ArrowArray* array = nullptr;
};

struct ListOptions {
  int64_t k = 10;
  ArrowRows history;     ///< fresh rows of the log, if any
  ArrowRows candidates;  ///< the only items to list, if any
  bool include_seen = false;
};

/// The best model of a run folder. Any number of threads may call it at once.
///
/// A call takes over the rows that it is given, and releases them even if it throws. It fills in
/// `result` with the columns that the command of its name writes, and the caller releases those. It
/// touches no file and prints nothing. A mistake in the rows throws std::runtime_error.
class Run {
 public:
  /// `device` is "auto", "cpu", "cuda" or "cuda:N".
  explicit Run(const std::filesystem::path& folder, const std::string& device = "auto");

  void predict(ArrowRows rows, ArrowRows result) const;
  void recommend(ArrowRows users, ArrowRows result, const ListOptions& options = {}) const;
  void similar(ArrowRows items, ArrowRows result, const ListOptions& options = {}) const;
  void embed(ArrowRows rows, ArrowRows result) const;
  /// The metrics on labelled rows, as JSON.
  std::string evaluate(ArrowRows rows) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace SPARSELOOM_API sparseloom
