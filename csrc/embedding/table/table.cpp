#include "csrc/embedding/table/table.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include "csrc/core/allocator.h"
#include "csrc/core/launch.h"
#include "csrc/embedding/table/initializer.h"

namespace sparseloom {
namespace {

/// The shares of all shards add up to `count`.
int64_t share_of(int64_t count, const std::optional<Shard>& shard) {
  if (!shard) {
    return count;
  }
  const auto before = [&](int64_t unit) {
    return count / shard->total * unit + count % shard->total * unit / shard->total;
  };
  return before(shard->end) - before(shard->first);
}

/// Moves the first `rows` rows into new memory for `allocated` rows.
void reallocate(at::Tensor& values, int64_t rows, int64_t allocated) {
  at::Tensor fresh = empty_output(sizes_with_rows(values, allocated), values.options());
  if (is_ours_alone(values)) {
    move_bytes(output_of(fresh), output_of(values), values.nbytes() / values.size(0) * rows);
  } else {
    fresh.narrow(0, 0, rows).copy_(values.narrow(0, 0, rows));
  }
  values = std::move(fresh);
}

IdMap::Entries host_entries(const Entries& entries, const at::Tensor& host_rows) {
  return {{entries.ids.const_data_ptr<int64_t>(), static_cast<size_t>(entries.ids.numel())},
          host_rows.mutable_data_ptr<int64_t>(),
          static_cast<const int64_t*>(input_of(entries.sightings))};
}

}  // namespace

std::vector<int64_t> sizes_with_rows(const at::Tensor& values, int64_t rows) {
  std::vector<int64_t> sizes = values.sizes().vec();
  sizes[0] = rows;
  return sizes;
}

BagsView Entries::view() const {
  return {rows.const_data_ptr<int64_t>(), static_cast<const int64_t*>(input_of(offsets)),
          input_of(weights), bags(), rows.numel()};
}

int64_t Table::draw_seed() { return at::randint(INT64_MAX, {}, at::kLong).item<int64_t>(); }

Table::Table(TableConfig config, int64_t seed, std::optional<Shard> shard)
    : config_(std::move(config)), shard_(shard) {
  int64_t allocated_rows = rows();
  if (const auto& dynamic = config_.dynamic) {
    map_.emplace(dynamic->admit_after, capacity());
    const int64_t reserved = share_of(config_.vocabulary_size, shard_);
    allocated_rows = std::max<int64_t>(std::min(reserved, capacity().value_or(reserved)), 1);
  }

  const auto scalar = [&](const std::string& name, int64_t initial) {
    const auto [tensor, is_initialized] = allocate(name, {}, at::kLong);
    return is_initialized ? tensor : tensor.fill_(initial);
  };
  seed_ = scalar("seed", seed);
  step_ = scalar("step", 0);
  rate_ = optim::learning_rate_of(optimizer());
  learning_rate_ = at::full({}, rate_, at::kDouble);

  const TableMemory memory = allocate("weight", {allocated_rows, config_.dim},
                                      at::device(place_for(at::kMeta)).dtype(config_.dtype));
  arrays_.push_back({"weight", memory.tensor});
  if (!memory.is_initialized) {
    initialize(arrays_.front());
  }
  if (!device().is_meta()) {
    config_.pretrained.reset();
  }
  set_frozen(config_.frozen);
}

Table Table::clone() const {
  Table copy = *this;
  copy.config_.allocator = nullptr;
  for (Array& array : copy.arrays_) {
    reallocate(array.values, rows(), weights().size(0));
  }
  for (at::Tensor* scalar : {&copy.step_, &copy.learning_rate_, &copy.seed_}) {
    *scalar = scalar->clone();
  }
  return copy;
}

TableMemory Table::allocate(const std::string& name, at::IntArrayRef sizes,
                            const at::TensorOptions& options) const {
  if (!config_.allocator || c10::multiply_integers(sizes) == 0) {
    return {empty_output(sizes, options)};
  }
  const at::ScalarType dtype = options.dtype().toScalarType();
  TableMemory memory = config_.allocator(name, sizes, dtype);
  const at::Tensor& tensor = memory.tensor;
  TORCH_CHECK(tensor.defined() && tensor.is_cpu() && tensor.is_contiguous() &&
                  tensor.sizes() == sizes && tensor.scalar_type() == dtype,
              "table \"", config_.name, "\": the memory for ", name,
              " must be a contiguous CPU tensor of ", dtype, " with shape ", sizes);
  return memory;
}

at::Device Table::place_for(std::optional<at::Device> module_device) const {
  if (!module_device) {
    return device();
  }
  const bool stays_on_host = module_device->is_meta() ? bool(config_.allocator) : config_.on_host;
  return stays_on_host ? at::kCPU : *module_device;
}

void Table::initialize(const Array& array) const {
  if (array.values.is_meta()) {
    return;
  }
  if (array.name == "weight") {
    initialize_weights(array.values);
  } else {
    array.values.narrow(0, 0, rows()).fill_(array.initial_value);
  }
}

void Table::initialize_weights(const at::Tensor& values) const {
  if (config_.pretrained.defined()) {
    values.copy_(config_.pretrained.detach().narrow(0, first_row(), rows()));
    return;
  }
  // In pieces, so that no temporary has the table's size.
  const int64_t piece = ceil_div(int64_t{1} << 18, config_.dim);
  for (int64_t first = 0; first < rows(); first += piece) {
    const at::Tensor ids =
        at::arange(first_row() + first, first_row() + std::min(first + piece, rows()), at::kLong);
    values.narrow(0, first, ids.numel()).copy_(initial_rows(config_, seed_.item<int64_t>(), ids));
  }
  const int64_t padding = config_.padding_id.value_or(-1);
  if (!config_.hashed && padding >= first_row() && padding < first_row() + rows()) {
    values[padding - first_row()].zero_();
  }
}

void Table::add_slots() {
  std::vector<Array> slots;
  std::visit(
      [&]<typename Optimizer>(const Optimizer& chosen) {
        const at::IntArrayRef sizes =
            weights().sizes().slice(0, optim::kIsRowwise<Optimizer> ? 1 : 2);
        for (const optim::Slot& slot : chosen.slots()) {
          const auto [values, is_initialized] = allocate(slot.name, sizes, math_options());
          slots.push_back({slot.name, values, slot.initial_value});
          if (!is_initialized) {
            initialize(slots.back());
          }
        }
      },
      optimizer());
  arrays_.insert(arrays_.end(), slots.begin(), slots.end());
}

void Table::forget_steps() {
  step_ = at::zeros_like(step_);  // A state that was handed out keeps its count.
  if (map_) {
    map_.emplace(config_.dynamic->admit_after, capacity());
    ++map_version_;
  }
}

void Table::restart(int64_t seed) {
  seed_.fill_(seed);
  forget_steps();
  for (const Array& array : arrays_) {
    initialize(array);
  }
}

void Table::set_frozen(bool frozen) {
  if (!frozen && arrays_.size() == 1) {
    add_slots();
  }
  config_.frozen = frozen;
}

at::TensorOptions Table::math_options() const {
  return weights().options().dtype(at::toOpMathType(config_.dtype));
}

std::optional<int64_t> Table::capacity() const {
  const std::optional<int64_t>& whole = config_.dynamic->capacity;
  return whole ? std::optional(share_of(*whole, shard_)) : std::nullopt;
}

at::Tensor Table::keys() const {
  return map_ ? at::tensor(map_->ids(), at::kLong)
              : at::arange(first_row(), first_row() + rows(), at::kLong);
}

bool Table::updates_every_row() const {
  return std::visit(
      [](const auto& chosen) {
        if constexpr (requires { chosen.updates_every_row(); }) {
          return chosen.updates_every_row();
        } else {
          return false;
        }
      },
      optimizer());
}

void Table::set_learning_rates(std::span<Table> tables, std::span<const double> rates,
                               const at::Tensor& factor) {
  for (size_t i = 0; i < tables.size(); ++i) {
    TORCH_CHECK(std::isfinite(rates[i]) && rates[i] >= 0, "table \"", tables[i].config_.name,
                "\": learning_rate must be finite and at least 0, but is ", rates[i]);
  }
  std::vector<at::Tensor> on_gpu;
  std::vector<at::Scalar> values;
  for (size_t i = 0; i < tables.size(); ++i) {
    Table& table = tables[i];
    const bool had_factor = std::exchange(table.rate_has_factor_, factor.defined());
    if (std::exchange(table.rate_, rates[i]) == rates[i] && !had_factor && !factor.defined()) {
      continue;
    }
    if (table.learning_rate_.is_cpu()) {
      table.learning_rate_.fill_(rates[i] * (factor.defined() ? factor.item<double>() : 1));
    } else {
      on_gpu.push_back(table.learning_rate_);
      values.emplace_back(rates[i]);
    }
  }
  if (!on_gpu.empty()) {
    at::_foreach_zero_(on_gpu);
    at::_foreach_add_(on_gpu, values);
    if (factor.defined()) {
      at::_foreach_mul_(on_gpu, factor.reshape({}).to(on_gpu.front().options()));
    }
  }
}

TableView Table::view_for_update() {
  TableView view{.dtype = dtype_of(weights()),
                 .weights = output_of(weights()),
                 .learning_rate = learning_rate_.const_data_ptr<double>(),
                 .step = step_.mutable_data_ptr<int64_t>(),
                 .seed = static_cast<uint64_t>(*seed_.const_data_ptr<int64_t>()),
                 .first_row = first_row()};
  for (size_t i = 1; i < arrays_.size(); ++i) {
    view.slots[i - 1] = output_of(arrays_[i].values);
  }
  if (!weights().is_inference()) {
    weights().unsafeGetTensorImpl()->bump_version();
  }
  return view;
}

Entries Table::entries_of(const at::Tensor& keys) const {
  if (map_) {
    return {.rows = at::full({keys.numel()}, kUnknownRow, at::kLong), .ids = keys.cpu()};
  }
  return {(first_row() == 0 ? keys : keys - first_row()).to(device())};
}

void Table::find_rows(Entries& entries) const {
  if (!is_current(entries)) {
    // Rows that an earlier map gave may still be shared with other holders of these entries.
    const bool copy = entries.map_version >= 0;
    const at::Tensor host_rows = entries.rows.to(at::kCPU, at::kLong, /*non_blocking=*/false, copy);
    map_->find(host_entries(entries, host_rows));
    entries.rows = host_rows.to(device());
    entries.map_version = map_version_;
  }
}

void Table::admit(std::span<Entries* const> features) {
  std::vector<at::Tensor> host_rows;
  std::vector<IdMap::Entries> on_host;
  int64_t most_rows = rows();
  for (Entries* entries : features) {
    find_rows(*entries);
    const IdMap::Entries& host =
        on_host.emplace_back(host_entries(*entries, host_rows.emplace_back(entries->rows.cpu())));
    most_rows += std::count(host.rows, host.rows + host.ids.size(), kUnknownRow);
  }
  if (most_rows == rows() && !capacity()) {
    return;  // No id is new, and nothing depends on when a row was last used.
  }
  reserve(most_rows);  // Before the map changes, in case memory runs out.
  const std::vector<int64_t> admitted = map_->admit(on_host, step_count() + 1);
  if (admitted.empty()) {
    return;
  }
  ++map_version_;
  for (size_t i = 0; i < features.size(); ++i) {
    features[i]->rows = host_rows[i].to(device());
  }
  std::vector<int64_t> ids(admitted.size());
  std::ranges::transform(admitted, ids.begin(), [&](int64_t row) { return map_->ids()[row]; });
  const at::Tensor rows = at::tensor(admitted, at::kLong).to(device());
  const at::Tensor values =
      initial_rows(config_, seed_.item<int64_t>(), at::tensor(ids, at::kLong));
  weights().index_copy_(0, rows, values.to(weights().options()));
  for (const Array& slot : std::span(arrays_).subspan(1)) {
    slot.values.index_fill_(0, rows, slot.initial_value);
  }
}

void Table::reserve(int64_t count) {
  const int64_t most = capacity().value_or(INT64_MAX);
  for (Array& array : arrays_) {
    if (const int64_t allocated = array.values.size(0); allocated < std::min(count, most)) {
      const int64_t wanted = std::min(std::max(count, allocated + allocated / 2), most);
      reallocate(array.values, rows(), wanted);
    }
  }
}

bool Table::would_move(std::optional<at::Device> target,
                       std::optional<at::ScalarType> dtype) const {
  const bool converts = dtype && *dtype != config_.dtype;
  if (converts) {
    check_table_dtype(config_.name, *dtype);
    TORCH_CHECK(!config_.allocator, "table \"", config_.name, "\" is mapped as ", config_.dtype,
                " and cannot become ", *dtype);
  }
  return converts || place_for(target) != device();
}

void Table::to(std::optional<at::Device> target, std::optional<at::ScalarType> dtype,
               bool will_load) {
  const at::Device destination = place_for(target);
  const at::ScalarType stored = dtype.value_or(config_.dtype);
  // Nothing is replaced until all is allocated, so that running out of memory leaves a whole table.
  std::vector<Array> moved = arrays_;
  for (Array& array : moved) {
    const at::ScalarType type = array.name == "weight" ? stored : at::toOpMathType(stored);
    if (!array.values.is_meta()) {
      array.values = array.values.to(destination, type);
      continue;
    }
    array.values = empty_output(array.values.sizes(), at::device(destination).dtype(type));
    if (!will_load) {
      initialize(array);
    }
  }
  if (destination.is_meta()) {
    forget_steps();
  } else {
    config_.pretrained.reset();
  }
  const at::Device for_numbers = destination.is_meta() ? at::kCPU : destination;
  step_ = step_.to(for_numbers);
  learning_rate_ = learning_rate_.to(for_numbers);
  arrays_ = std::move(moved);
  config_.dtype = stored;
}

}  // namespace sparseloom
