// What a table stores, and how it checks and loads that again.
#include <ATen/Functions.h>

#include "csrc/embedding/table/table.h"

namespace sparseloom {
namespace {

/// Shares the memory but not the storage, which torch.save would write whole, spare rows included.
at::Tensor first_rows(const at::Tensor& values, int64_t rows) {
  if (rows == values.size(0)) {
    return values.detach();
  }
  if (values.is_meta()) {
    return values.new_empty(sizes_with_rows(values, rows));
  }
  const auto keep_alive = [values](void* /*data*/) {};
  return at::from_blob(values.mutable_data_ptr(), sizes_with_rows(values, rows), keep_alive,
                       values.options());
}

std::vector<int64_t> concatenate(std::span<const Table::State> pieces, const std::string& name) {
  std::vector<int64_t> all;
  for (const Table::State& piece : pieces) {
    const at::Tensor host = piece.at(name).to(at::kCPU).contiguous();
    const int64_t* data = host.const_data_ptr<int64_t>();
    all.insert(all.end(), data, data + host.numel());
  }
  return all;
}

}  // namespace

Table::State Table::state() const {
  State state{{"step", step_.detach()}, {"seed", seed_.detach()}};
  for (const Array& array : arrays_) {
    state[array.name] = first_rows(array.values, rows());
  }
  if (map_) {
    const IdMap::Snapshot snapshot = map_->snapshot();
    state["ids"] = at::tensor(snapshot.ids, at::kLong);
    state["last_used"] = at::tensor(snapshot.last_used, at::kLong);
    state["sighted_ids"] = at::tensor(snapshot.sighted_ids, at::kLong);
    state["sightings"] = at::tensor(snapshot.sightings, at::kLong);
  }
  return state;
}

std::vector<std::string> Table::state_names() const {
  std::vector<std::string> names{"step", "seed"};
  for (const Array& array : arrays_) {
    names.push_back(array.name);
  }
  if (map_) {
    names.insert(names.end(), {"ids", "last_used", "sighted_ids", "sightings"});
  }
  return names;
}

void Table::check_state(const State& state, int64_t count) const {
  const auto expect = [&](const std::string& name, at::IntArrayRef sizes, bool is_floating) {
    const at::Tensor& tensor = state.at(name);
    TORCH_CHECK(tensor.sizes() == sizes && tensor.layout() == at::kStrided && !tensor.is_meta() &&
                    (is_floating ? tensor.is_floating_point() : tensor.scalar_type() == at::kLong),
                config_.name, ".", name, " must be ", is_floating ? "floating" : "int64",
                " with shape ", sizes, ", but is ", tensor.dtype(), " with shape ", tensor.sizes());
    return tensor;
  };
  expect("seed", {}, false);
  const auto step = expect("step", {}, false).item<int64_t>();
  TORCH_CHECK(step >= 0 && step < INT64_MAX / 2, config_.name, ".step is not a count: ", step);
  if (map_) {
    count = expect("ids", {state.at("ids").numel()}, false).numel();
    expect("last_used", {count}, false);
    expect("sightings", expect("sighted_ids", {state.at("sighted_ids").numel()}, false).sizes(),
           false);
  }
  for (const Array& array : arrays_) {
    expect(array.name, sizes_with_rows(array.values, count), true);
  }
}

std::function<void()> Table::prepare_load(std::vector<State> pieces, bool assign) {
  std::optional<IdMap> map;
  if (map_) {
    const auto list = [&](const std::string& name) { return concatenate(pieces, name); };
    map.emplace(
        config_.dynamic->admit_after, capacity(),
        IdMap::Snapshot{list("ids"), list("last_used"), list("sighted_ids"), list("sightings")});
  }
  const int64_t count = map ? map->size() : rows();
  const bool adopts = assign && pieces.size() == 1 && !config_.allocator && count > 0;

  return [this, pieces = std::move(pieces), adopts, count, map = std::move(map)]() mutable {
    if (map && !adopts) {
      reserve(count);
    }
    for (Array& array : arrays_) {
      int64_t first = 0;
      for (const State& piece : pieces) {
        const at::Tensor source = piece.at(array.name).detach();
        if (adopts) {
          array.values = source.to(array.values.options()).contiguous();
        } else {
          array.values.narrow(0, first, source.size(0)).copy_(source);
        }
        first += source.size(0);
      }
    }
    step_.copy_(pieces.front().at("step"));
    seed_.copy_(pieces.front().at("seed"));
    map_ = std::move(map);
    ++map_version_;
  };
}

}  // namespace sparseloom
