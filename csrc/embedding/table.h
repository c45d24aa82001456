#pragma once

#include <sparseloom/embedding/config.h>
#include <sparseloom/embedding/id_map.h>
#include <sparseloom/embedding/update_kernel.h>

#include <map>

namespace sparseloom {

/// The rows that one feature reads, in tensors of our own on the table's device.
struct Entries {
  at::Tensor rows;     // [entries], int64
  at::Tensor offsets;  // [bags + 1], int64, or undefined if each bag is one entry
  at::Tensor weights;  // [entries], of the table's math type, or undefined
  // Only for a dynamic table, and in host memory:
  at::Tensor ids;            // [entries], int64
  at::Tensor sightings;      // [entries], how many occurrences each stands for; undefined for one
  int64_t map_version = -1;  // of the map that gave `rows`

  int64_t bags() const { return offsets.defined() ? offsets.numel() - 1 : rows.numel(); }
  BagsView view() const;
};

/// One table's weights, with the state of its optimizer and, if it is dynamic, its id map.
class Table {
 public:
  using State = std::map<std::string, at::Tensor>;

  Table(TableConfig config, const optim::Optimizer& default_optimizer);

  const TableConfig& config() const { return config_; }
  const optim::Optimizer& optimizer() const { return *config_.optimizer; }
  at::Device device() const { return weights().device(); }
  at::TensorOptions math_options() const;
  int64_t rows() const { return map_ ? map_->size() : config_.vocabulary_size; }
  /// Every allocated row, which for a dynamic table may be more than `rows()`.
  const at::Tensor& weights() const { return arrays_.front().values; }
  bool updates_every_row() const;
  int64_t step_count() const { return step_.item<int64_t>(); }

  void set_frozen(bool frozen);
  void set_learning_rate(double rate);
  /// For an update, which this announces to autograd.
  TableView view_for_update();

  /// Brings the rows of a dynamic table's entries up to date.
  void find_rows(Entries& entries) const;
  /// Makes the admissions and evictions of one step, and fills in the rows of the admitted.
  void admit(std::span<Entries* const> features);

  State state() const;
  /// Checks a state that has the keys of `state()`. The result loads it, and cannot be refused.
  std::function<void()> prepare_load(const State& state, bool assign);

  /// Whether `to` would change anything. Throws if it cannot be done.
  bool would_move(std::optional<at::Device> device, std::optional<at::ScalarType> dtype) const;
  void to(std::optional<at::Device> device, std::optional<at::ScalarType> dtype);

 private:
  /// A tensor with one element or row for each row of the table.
  struct Array {
    std::string name;
    at::Tensor values;
    double initial_value = 0;
  };

  TableMemory allocate(const std::string& name, at::IntArrayRef sizes,
                       const at::TensorOptions& options) const;
  void initialize_weights();
  void add_slots();
  void reserve(int64_t count);

  TableConfig config_;
  std::vector<Array> arrays_;  // the weights, then the slots
  at::Tensor step_;            // on the device, like the rate, so that a step can be captured
  at::Tensor learning_rate_;
  at::Tensor seed_;  // in host memory
  double rate_on_device_;
  std::optional<IdMap> map_;
  int64_t map_version_ = 0;
};

}  // namespace sparseloom
