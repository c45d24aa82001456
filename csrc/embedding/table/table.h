#pragma once

#include <sparseloom/table_config.h>

#include <map>

#include "csrc/embedding/table/id_map.h"
#include "csrc/embedding/table/views.h"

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

/// What one rank holds of a table: a range of its rows, or of a dynamic table's buckets of ids.
struct Shard {
  int64_t first;
  int64_t end;
  int64_t total;

  int64_t size() const { return end - first; }
};

/// One table's weights, with the state of its optimizer and, if it is dynamic, its id map. The
/// configuration always describes the whole table, and all else what is held here.
class Table {
 public:
  using State = std::map<std::string, at::Tensor>;

  /// From torch's default generator.
  static int64_t draw_seed();

  /// Takes a checked configuration. Unless it is mapped, the table is on the meta device until
  /// `to`.
  Table(TableConfig config, int64_t seed, std::optional<Shard> shard = std::nullopt);

  /// A copy that shares nothing, and is not mapped.
  Table clone() const;

  const TableConfig& config() const { return config_; }
  const optim::Optimizer& optimizer() const { return *config_.optimizer; }
  at::Device device() const { return weights().device(); }
  at::TensorOptions math_options() const;
  const std::optional<Shard>& shard() const { return shard_; }
  int64_t first_row() const { return shard_ && !map_ ? shard_->first : 0; }
  int64_t rows() const {
    return map_ ? map_->size() : shard_ ? shard_->size() : config_.vocabulary_size;
  }
  /// Of a dynamic table. A shard has its share of the configured one.
  std::optional<int64_t> capacity() const;
  /// For each row, its number in the whole table, or its id if that is dynamic. On the CPU.
  at::Tensor keys() const;
  /// Every allocated row, which for a dynamic table may be more than `rows()`.
  const at::Tensor& weights() const { return arrays_.front().values; }
  at::Tensor held_weights() const { return weights().narrow(0, 0, rows()).detach(); }
  bool updates_every_row() const;
  int64_t step_count() const { return step_.item<int64_t>(); }
  double learning_rate() const { return rate_; }

  /// Forgets all training, and takes the initializer's values under another seed.
  void restart(int64_t seed);
  void set_frozen(bool frozen);
  /// One for each table, in a few launches for all. A `factor` on the device multiplies them there.
  static void set_learning_rates(std::span<Table> tables, std::span<const double> rates,
                                 const at::Tensor& factor = {});
  /// For an update, which this announces to autograd.
  TableView view_for_update();

  /// One entry for each of some keys that belong here.
  Entries entries_of(const at::Tensor& keys) const;
  bool is_current(const Entries& entries) const {
    return !map_ || entries.map_version == map_version_;
  }
  /// Brings the rows of a dynamic table's entries up to date.
  void find_rows(Entries& entries) const;
  /// Makes the admissions and evictions of one step, and fills in the rows of the admitted.
  void admit(std::span<Entries* const> features);

  State state() const;
  std::vector<std::string> state_names() const;
  /// Checks the types and shapes of a state that has those names. Unless the table is dynamic, it
  /// must have `count` rows.
  void check_state(const State& state, int64_t count) const;
  /// Takes checked states whose rows add up to the table's, in order. The result loads them, and
  /// cannot be refused.
  std::function<void()> prepare_load(std::vector<State> pieces, bool assign);

  /// Whether `to` would change anything. Throws if it cannot be done.
  bool would_move(std::optional<at::Device> device, std::optional<at::ScalarType> dtype) const;
  /// Leaving the meta device gives the initial values, unless a load is about to replace them.
  void to(std::optional<at::Device> device, std::optional<at::ScalarType> dtype,
          bool will_load = false);

 private:
  /// A tensor with one element or row for each row of the table.
  struct Array {
    std::string name;
    at::Tensor values;
    double initial_value = 0;
  };

  TableMemory allocate(const std::string& name, at::IntArrayRef sizes,
                       const at::TensorOptions& options) const;
  at::Device place_for(std::optional<at::Device> module_device) const;
  void initialize(const Array& array) const;
  void initialize_weights(const at::Tensor& values) const;
  void forget_steps();
  void add_slots();
  void reserve(int64_t count);

  TableConfig config_;
  std::optional<Shard> shard_;
  std::vector<Array> arrays_;  // the weights, then the slots
  at::Tensor step_;            // on the device, like the rate, so that a step can be captured
  at::Tensor learning_rate_;
  at::Tensor seed_;  // in host memory
  double rate_;
  bool rate_has_factor_ = false;  // by which `learning_rate_` differs from it
  std::optional<IdMap> map_;
  int64_t map_version_ = 0;
};

/// With its defaults filled in. Throws if it is not valid.
TableConfig checked_table(TableConfig config, const optim::Optimizer& default_optimizer);
void check_table_dtype(const std::string& table, at::ScalarType dtype);

/// The sizes of `values`, with another number of rows.
std::vector<int64_t> sizes_with_rows(const at::Tensor& values, int64_t rows);

}  // namespace sparseloom
