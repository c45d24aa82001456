#include "training/config/node.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace sparseloom::training {
namespace {

template <typename T>
void check_range(const Node& node, T value, T min, T max) {
  if (value < min) {
    node.fail("must be at least ", min, ", but is ", node.dump());
  }
  if (value > max) {
    node.fail("must be at most ", max, ", but is ", node.dump());
  }
}

}  // namespace

Node::Node(Json document)
    : document_(std::make_shared<const Json>(std::move(document))),
      value_(document_->is_null() ? nullptr : document_.get()) {}

bool Node::is_object() const { return *this && value_->is_object(); }
bool Node::is_list() const { return *this && value_->is_array(); }
bool Node::is_text() const { return *this && value_->is_string(); }
bool Node::is_number() const { return *this && value_->is_number(); }

Node Node::child(const Json* value, std::string key, std::string path) const {
  Node node;
  node.document_ = document_;
  node.value_ = value != nullptr && !value->is_null() ? value : nullptr;
  node.key_ = std::move(key);
  node.path_ = std::move(path);
  return node;
}

void Node::expect(bool holds, std::string_view what) const {
  if (!*this) {
    fail("is missing; it must be ", what);
  }
  if (!holds) {
    fail("must be ", what, ", but is ",
         is_object() ? "an object"
         : is_list() ? "a list"
         : is_text() ? quote(text())
                     : dump());
  }
}

Node Node::operator[](std::string_view key) const {
  const std::string name(key);
  const Json* member = nullptr;
  if (*this) {
    expect(is_object(), "an object");
    const auto found = value_->find(name);
    member = found == value_->end() ? nullptr : &*found;
  }
  return child(member, name, path_.empty() ? name : path_ + "." + name);
}

std::vector<Node> Node::members() const {
  std::vector<Node> nodes;
  if (*this) {
    expect(is_object(), "an object");
    for (const auto& item : value_->items()) {
      if (!item.value().is_null()) {
        nodes.push_back((*this)[item.key()]);
      }
    }
  }
  return nodes;
}

std::vector<Node> Node::elements() const {
  std::vector<Node> nodes;
  if (*this) {
    expect(is_list(), "a list");
    for (const Json& element : *value_) {
      nodes.push_back(child(&element, "", concat(path_, "[", nodes.size(), "]")));
    }
  }
  return nodes;
}

std::vector<Node> Node::one_or_more() const {
  return *this && !is_list() ? std::vector{*this} : elements();
}

Node Node::allow_keys(const Names& keys, const Names& more_keys) const {
  Names allowed = keys;
  allowed.insert(allowed.end(), more_keys.begin(), more_keys.end());
  for (const Node& member : members()) {
    if (std::ranges::find(allowed, member.key()) == allowed.end()) {
      member.fail("unknown key", suggest(member.key(), allowed));
    }
  }
  return *this;
}

Node Node::required() const {
  if (!*this) {
    fail("is missing");
  }
  return *this;
}

bool Node::boolean() const {
  expect(*this && value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

int64_t Node::integer(int64_t min, int64_t max) const {
  // 1e6 is a whole number too.
  const double approximate = is_number() ? value_->get<double>() : NAN;
  expect(approximate == std::floor(approximate), "a whole number");
  if (std::abs(approximate) >= 0x1p63) {
    fail("must be from ", min, " to ", max, ", but is ", dump());
  }
  const auto value = value_->get<int64_t>();
  check_range(*this, value, min, max);
  return value;
}

double Node::number(double min, double max) const {
  expect(is_number(), "a number");
  const auto value = value_->get<double>();
  check_range(*this, value, min, max);
  return value;
}

std::string Node::text() const {
  expect(is_text(), "text");
  return value_->get<std::string>();
}

std::string Node::choice(const Names& choices) const {
  if (!*this) {
    fail("is missing", suggest("", choices));
  }
  std::string value = text();
  if (std::ranges::find(choices, value) == choices.end()) {
    fail("unknown value ", quote(value), suggest(value, choices));
  }
  return value;
}

Node::Names Node::texts() const {
  Names values;
  for (const Node& element : one_or_more()) {
    values.push_back(element.text());
  }
  return values;
}

std::string Node::dump(int indent) const {
  return *this ? value_->dump(indent, ' ', false, Json::error_handler_t::replace) : "null";
}

const Json& Node::json() const { return *required().value_; }

std::string first_difference(const Node& a, const Node& b) {
  std::vector<std::pair<Node, Node>> children;
  if (a.is_object() && b.is_object()) {
    for (const Node& member : a.members()) {
      children.emplace_back(member, b[member.key()]);
    }
    for (const Node& member : b.members()) {
      if (!a[member.key()]) {
        children.emplace_back(a[member.key()], member);
      }
    }
  } else if (a.is_list() && b.is_list() && a.json().size() == b.json().size()) {
    const std::vector<Node> others = b.elements();
    for (const Node& element : a.elements()) {
      children.emplace_back(element, others[children.size()]);
    }
  } else if (a && b ? a.json() != b.json() : a || b) {
    return a.path().empty() ? "config" : a.path();
  }
  for (const auto& [left, right] : children) {
    if (std::string path = first_difference(left, right); !path.empty()) {
      return path;
    }
  }
  return "";
}

}  // namespace sparseloom::training
