// The fused optimizers, and their construction from names for configs and for Python.
#pragma once

#include <sparseloom/optimizers/adagrad.h>
#include <sparseloom/optimizers/adagrad_momentum.h>
#include <sparseloom/optimizers/adam.h>
#include <sparseloom/optimizers/ftrl.h>
#include <sparseloom/optimizers/rowwise_adagrad.h>
#include <sparseloom/optimizers/sgd.h>

#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace SPARSELOOM_API sparseloom {
namespace optim {

using Optimizer = std::variant<SGD, Adagrad, RowwiseAdagrad, AdagradMomentum, Adam, FTRL>;

/// An argument whose default is an Interval also takes a number `c`, for `[-c, c]`.
using Value = std::variant<double, bool, Interval>;
using Arguments = std::vector<std::pair<std::string, Value>>;

/// "sgd", "adagrad", "rowwise_adagrad", "adagrad_momentum", "adam" and "ftrl".
std::vector<std::string> names();

/// Throws for an unknown name or argument, and for a value of the wrong type or range.
Optimizer make(std::string_view name, const Arguments& arguments = {});

/// Every argument with its value. `arguments_of(make(name))` gives the valid keys and defaults.
Arguments arguments_of(const Optimizer& optimizer);

std::string_view name_of(const Optimizer& optimizer);
double learning_rate_of(const Optimizer& optimizer);

/// Throws for a value outside its range.
void check(const Optimizer& optimizer);

}  // namespace optim
}  // namespace SPARSELOOM_API sparseloom
