#include "training/model/layer.h"

#include "training/model/memory.h"
#include "training/model/optimizer.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kMaxParameterElements = int64_t{1} << 28;

std::map<std::string, const LayerType*>& layer_registry() {
  static std::map<std::string, const LayerType*> types;
  return types;
}

const char* describe(Kind kind) {
  return kind == Kind::kDense    ? "a dense input"
         : kind == Kind::kSparse ? "a sparse matrix"
                                 : "a bag feature with \"pooled\": false";
}

}  // namespace

std::string Value::shape() const {
  std::string text = kind() == Kind::kDense ? "[rows"
                     : kind() == Kind::kBag ? "bag [ids"
                                            : "sparse [entries";
  for (const int64_t size : (dense.defined() ? dense : sparse->values()).sizes().slice(1)) {
    text += concat(", ", size);
  }
  return text + "]";
}

Value Value::map(c10::function_ref<at::Tensor(const at::Tensor&)> function) const {
  if (!dense.defined()) {
    return sparse->with_values(function(sparse->values()));
  }
  Value result = *this;
  result.dense = function(dense);
  return result;
}

void LayerBuilder::takes(const std::vector<Kind>& kinds) const {
  if (!std::ranges::equal(inputs_, kinds, {}, &Value::kind)) {
    std::string list;
    for (const Kind kind : kinds) {
      list += concat(list.empty() ? "" : ", then ", describe(kind));
    }
    refuse_inputs("takes " + list);
  }
}

void LayerBuilder::takes_one() const {
  if (inputs_.size() != 1) {
    refuse_inputs("takes one input");
  }
}

int64_t LayerBuilder::takes_rows() const {
  if (inputs_.size() != 1 || !inputs_[0].dense.defined()) {
    refuse_inputs("takes one dense input (a concat layer joins several)");
  }
  return inputs_[0].dense.size(-1);
}

void LayerBuilder::takes_dense(size_t at_least) const {
  if (inputs_.size() < at_least ||
      std::ranges::any_of(inputs_, [](const Value& input) { return input.sparse.has_value(); })) {
    refuse_inputs(concat("takes ", at_least, " or more dense inputs"));
  }
}

void LayerBuilder::takes_equal_shapes() const {
  for (const Value& input : inputs_) {
    if (input.shape() != inputs_[0].shape()) {
      refuse_inputs("takes inputs of one shape");
    }
  }
}

void LayerBuilder::refuse_inputs(const std::string& reason) const {
  const Node::Names names = config_["inputs"].texts();
  std::string list;
  for (size_t i = 0; i < names.size(); ++i) {
    list += concat(i == 0 ? "" : ", ", quote(names[i]), " ", inputs_[i].shape());
  }
  config_["inputs"].fail(config_["type"].text(), " ", reason, ", but got ", list);
}

int64_t LayerBuilder::width(const Node& setting) const {
  if (!setting.is_text()) {
    return setting.integer(1, kMaxWidth);
  }
  setting.choice({"classes"});
  if (schema_.classes.empty()) {
    setting.fail("the label has no classes under this loss");
  }
  return std::ssize(schema_.classes);
}

at::Tensor LayerBuilder::allocate(at::IntArrayRef sizes,
                                  c10::function_ref<void(const at::Tensor&)> fill) const {
  const int64_t count = c10::multiply_integers(sizes);
  if (count > kMaxParameterElements) {
    config_.fail("needs a parameter of shape ", sizes, ", but the limit is ", kMaxParameterElements,
                 " elements");
  }
  if (!parameters_.are_for_checking()) {
    at::Tensor values = at::empty(sizes, at::kFloat);
    fill(values);
    return values;
  }
  check_fits(config_, "the layers",
             (parameters_.count() + count) * bytes_per_parameter(optim::SGD{}),
             "make them smaller");
  // Pages of zeros that are only read take no memory.
  void* zeros = std::calloc(count + 1, sizeof(float));
  TORCH_CHECK(zeros != nullptr, "out of memory");
  return at::from_blob(zeros, sizes, std::free, at::dtype(at::kFloat));
}

std::string LayerBuilder::qualified(const std::string& name) const {
  return config_["name"].text() + "." + name;
}

Parameter LayerBuilder::parameter(const std::string& name, at::IntArrayRef sizes, double value) {
  return parameters_.add(qualified(name), allocate(sizes, [&](auto& all) { all.fill_(value); }));
}

Parameter LayerBuilder::random_parameter(const std::string& name, at::IntArrayRef sizes,
                                         int64_t outputs) {
  outputs_ += outputs;
  const double bound = std::sqrt(6.0 / (sizes.back() + outputs));
  return parameters_.add(qualified(name),
                         allocate(sizes, [&](auto& all) { all.uniform_(-bound, bound); }));
}

at::Tensor LayerBuilder::buffer(const std::string& name, at::IntArrayRef sizes, double value) {
  return parameters_.add_buffer(qualified(name),
                                allocate(sizes, [&](auto& all) { all.fill_(value); }));
}

double read_dropout(const Node& rate) {
  const double value = rate.number_or(0, 0, 1);
  if (value == 1) {
    rate.fail("must be below 1, which would drop everything");
  }
  return value;
}

at::Tensor apply_dropout(const at::Tensor& x, double rate, bool training) {
  return training && rate > 0 ? at::dropout(x, rate, /*train=*/true) : x;
}

LayerType::LayerType(const std::string& name, Forward (*build)(LayerBuilder&), Node::Names keys)
    : build(build), keys(std::move(keys)) {
  layer_registry().emplace(name, this);
}

const LayerType& LayerType::named(const Node& name) {
  Node::Names names;
  for (const auto& entry : layer_registry()) {
    names.push_back(entry.first);
  }
  return *layer_registry().at(name.choice(names));
}

}  // namespace sparseloom::training
