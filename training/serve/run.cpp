#include <sparseloom/run.h>

#include <nlohmann/json.hpp>

#include "training/config/console.h"
#include "training/io/tables/c_data.h"
#include "training/serve/predictor.h"

namespace sparseloom {
namespace {

using training::Console;
using training::Predictor;
using training::Request;

/// One call, which says nothing and releases whatever it did not get to import.
class Call {
 public:
  Call(ArrowRows rows, const ListOptions& options)
      : given_{rows, options.history, options.candidates}, options_(options) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() {
    for (const auto [schema, array] : given_) {
      release(schema);
      release(array);
    }
  }

  Request request() const {
    TORCH_CHECK(given_[0].array != nullptr && options_.k > 0,
                "a call needs rows, and a positive k");
    const auto input = [](const char* name, ArrowRows rows) {
      return rows.array != nullptr ? training::import_rows(name, rows) : training::Input();
    };
    return {.data = input("data", given_[0]),
            .k = options_.k,
            .history = input("history", given_[1]),
            .candidates = input("candidates", given_[2]),
            .includes_seen = options_.include_seen};
  }

  void write(Predictor& predictor, void (Predictor::*command)(const Request&),
             ArrowRows result) const {
    std::vector<training::OutputColumn> columns;
    Request asked = request();
    asked.output.columns = &columns;
    (predictor.*command)(asked);
    training::export_rows(std::move(columns), result);
  }

 private:
  static void release(auto* part) {
    if (part != nullptr && part->release != nullptr) {
      part->release(part);
    }
  }

  std::array<ArrowRows, 3> given_;
  ListOptions options_;
  Console silence_{nullptr};
  Console::Scope scope_{silence_};
};

}  // namespace

struct Run::State {
  std::unique_ptr<Predictor> predictor;
};

Run::Run(const std::filesystem::path& folder, const std::string& device)
    : state_(std::make_shared<State>(Predictor::open({folder}, device))) {}

void Run::predict(ArrowRows rows, ArrowRows result) const {
  Call(rows, {}).write(*state_->predictor, &Predictor::predict, result);
}

void Run::recommend(ArrowRows users, ArrowRows result, const ListOptions& options) const {
  Call(users, options).write(*state_->predictor, &Predictor::recommend, result);
}

void Run::similar(ArrowRows items, ArrowRows result, const ListOptions& options) const {
  Call(items, options).write(*state_->predictor, &Predictor::similar, result);
}

void Run::embed(ArrowRows rows, ArrowRows result) const {
  Call(rows, {}).write(*state_->predictor, &Predictor::embed, result);
}

std::string Run::evaluate(ArrowRows rows) const {
  const Call call(rows, {});
  return state_->predictor->evaluate(call.request()).json().dump();
}

}  // namespace sparseloom
