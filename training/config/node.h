// Typed access to a config, with errors that name the key path.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "training/config/error.h"

namespace sparseloom::training {

/// Objects keep the order of their keys.
using Json = nlohmann::ordered_json;

/// A place in a JSON document, which may be absent. Cheap to copy; keeps the document alive.
///
///   const Node train = config["train"].allow_keys({"epochs", "device"});
///   const int64_t epochs = train["epochs"].integer_or(5, /*min=*/1);
///   const std::string device = train["device"].choice_or("auto", {"auto", "cpu", "cuda"});
///
/// Every reader throws UserError when the value has another type or lies outside [min, max]. Those
/// without `_or` also throw when it is absent. `null` counts as absent.
class Node {
 public:
  using Names = std::vector<std::string>;
  static constexpr int64_t kMaxInteger = std::numeric_limits<int64_t>::max();
  static constexpr double kMaxNumber = std::numeric_limits<double>::max();

  Node() = default;
  explicit Node(Json document);

  explicit operator bool() const { return value_ != nullptr; }
  bool is_object() const;
  bool is_list() const;
  bool is_text() const;
  bool is_number() const;

  /// As in "model[2].units".
  const std::string& path() const { return path_; }
  /// The last part of the path, for a member of an object.
  const std::string& key() const { return key_; }

  /// A member of an object. Every member of an absent node is absent.
  Node operator[](std::string_view key) const;
  /// The members of an object and the elements of a list, in order; none if absent.
  std::vector<Node> members() const;
  std::vector<Node> elements() const;
  /// The elements of a list; any other value counts as a list of one.
  std::vector<Node> one_or_more() const;

  /// Refuses a key that is in neither list, and suggests the nearest.
  Node allow_keys(const Names& keys, const Names& more_keys = {}) const;
  /// Refuses an absent node.
  Node required() const;

  bool boolean() const;
  int64_t integer(int64_t min = -kMaxInteger, int64_t max = kMaxInteger) const;
  double number(double min = -kMaxNumber, double max = kMaxNumber) const;
  std::string text() const;
  std::string choice(const Names& choices) const;
  /// The texts of one_or_more().
  Names texts() const;

  bool boolean_or(bool fallback) const { return *this ? boolean() : fallback; }
  int64_t integer_or(int64_t fallback, int64_t min = -kMaxInteger,
                     int64_t max = kMaxInteger) const {
    return *this ? integer(min, max) : fallback;
  }
  double number_or(double fallback, double min = -kMaxNumber, double max = kMaxNumber) const {
    return *this ? number(min, max) : fallback;
  }
  std::string text_or(const std::string& fallback) const { return *this ? text() : fallback; }
  std::string choice_or(const std::string& fallback, const Names& choices) const {
    return *this ? choice(choices) : fallback;
  }

  /// Throws UserError("path: message").
  template <typename... Parts>
  [[noreturn]] void fail(const Parts&... message) const {
    throw UserError(path_.empty() ? "config" : path_, ": ", message...);
  }

  /// The value as JSON text, on one line unless `indent` is given; "null" if absent.
  std::string dump(int indent = -1) const;
  const Json& json() const;

 private:
  Node child(const Json* value, std::string key, std::string path) const;
  void expect(bool holds, std::string_view what) const;

  std::shared_ptr<const Json> document_;
  const Json* value_ = nullptr;
  std::string key_;
  std::string path_;
};

/// The path of the first value that differs between two nodes, or "" if they are equal.
std::string first_difference(const Node& a, const Node& b);

}  // namespace sparseloom::training
