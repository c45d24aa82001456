#include "csrc/embedding/update/gradients.h"

#include <ATen/Functions.h>
#include <ATen/Parallel.h>

#include <ranges>

#include "csrc/core/check.h"
#include "csrc/core/launch.h"
#include "csrc/embedding/update/collect_kernel.h"
#include "csrc/embedding/update/presum.h"

namespace sparseloom {
namespace {

constexpr double kProbe = Probe::kUnit;
/// Every so many passes the collected gradients are merged, which bounds their memory.
constexpr int64_t kPassesPerMerge = 16;
/// A loop may skip its first few steps, but not so many.
constexpr int64_t kMostMissedSteps = 10;
/// After so many passes, something must be known to apply them. And a dynamic table's ids, which
/// merging cannot bound, may not outnumber both the table's rows and `kIdsAlwaysAllowed`.
constexpr int64_t kPassesBeforeLimit = 1000;
constexpr int64_t kIdsAlwaysAllowed = int64_t{1} << 16;

std::vector<GradientSource> sources_of(const Pieces& pieces) {
  std::vector<GradientSource> sources;
  sources.reserve(pieces.size());
  for (const Piece& piece : pieces) {
    sources.push_back({piece.entries.view(), input_of(piece.values)});
  }
  TORCH_CHECK(TableGradient{sources}.entries() < INT32_MAX,
              "Embedding: one step must look up fewer than 2^31 ids in a table");
  return sources;
}

Probe probe_in(const at::Tensor& number) { return {dtype_of(number), output_of(number)}; }

void reset_probe(const at::Tensor& probe) {
  const at::Tensor overflow = probe.isfinite().logical_not();
  probe.fill_(kProbe).masked_fill_(overflow, INFINITY);
}

/// Entries that give every row a gradient of zero.
Entries every_row(const Table& table) {
  const at::TensorOptions options = table.math_options().dtype(at::kLong);
  return {at::arange(table.rows(), options), at::arange(2, options) * table.rows()};
}

/// `[count, dim]` in plain memory, where only the rows may lie apart.
at::Tensor as_rows(const at::Tensor& gradient, int64_t count, int64_t dim) {
  at::Tensor rows = gradient.layout() == at::kStrided ? gradient : gradient.to_dense();
  rows = (rows.dim() == 2 ? rows : rows.reshape({count, dim})).resolve_neg();
  return rows.stride(1) == 1 && !rows._is_zerotensor()
             ? rows
             : at::empty({count, dim}, rows.options()).copy_(rows);
}

/// One entry for each distinct id, and then padding, since only the device knows their number.
struct Merged {
  Piece piece;
  at::Tensor count;
  at::Tensor ids;  // these two are by a dynamic table's stand-ins for rows
  at::Tensor sightings;

  Piece first(int64_t entries) const {
    const at::Tensor rows = piece.entries.rows.narrow(0, 0, entries);
    const auto pick = [&](const at::Tensor& all) {
      return all.defined() ? all.index_select(0, rows.cpu()) : all;
    };
    return {{.rows = rows, .ids = pick(ids), .sightings = pick(sightings)},
            piece.values.narrow(0, 0, entries)};
  }
};

/// The count is undefined if there is no padding. A GPU pads with zeros.
Merged merged(const Table& table, Pieces pieces, const Groups* groups) {
  int64_t limit = table.config().vocabulary_size;
  at::Tensor ids;
  at::Tensor sightings;
  if (table.config().dynamic) {
    // Ids may have no row yet, so their ranks among these ids stand in for rows.
    std::vector<at::Tensor> all_ids;
    all_ids.reserve(pieces.size());
    for (const Piece& piece : pieces) {
      all_ids.push_back(piece.entries.ids);
    }
    ids = std::get<0>(at::_unique(at::cat(all_ids)));
    sightings = at::zeros_like(ids);
    limit = ids.numel();
    for (Piece& piece : pieces) {
      Entries& entries = piece.entries;
      const at::Tensor ranks = at::searchsorted(ids, entries.ids);
      const at::Tensor is_padding = entries.rows.cpu() == kNoRow;
      sightings.index_add_(
          0, ranks,
          entries.sightings.defined() ? entries.sightings : is_padding.logical_not().to(at::kLong));
      entries.rows = ranks.masked_fill(is_padding, kNoRow).to(table.device());
    }
  }

  const std::vector<GradientSource> sources = sources_of(pieces);
  const TableGradient gradient{sources, limit, table.config().dim, groups};
  if (table.device().is_cpu() && !ids.defined() && gradient.is_merged()) {
    return {std::move(pieces.front())};
  }
  const int64_t capacity = std::min(gradient.entries(), limit);
  at::Tensor sums = empty_output({capacity, gradient.dim}, table.math_options());
  at::Tensor rows = at::empty({capacity}, sums.options().dtype(at::kLong));
  const at::Tensor count = at::zeros({}, rows.options());
  launch(table.device(),
         RowSumsArgs{gradient, dtype_of(sums), capacity, rows.mutable_data_ptr<int64_t>(),
                     output_of(sums), count.mutable_data_ptr<int64_t>()});
  const Merged padded{{{.rows = rows}, sums}, count, ids, sightings};
  return count.is_cpu() ? Merged{padded.first(count.item<int64_t>())} : padded;
}

}  // namespace

at::Tensor merged_norm(const Table& table, const Pieces& pieces, double p, const Groups* groups) {
  const at::Tensor sums = merged(table, pieces, groups).piece.values;
  return sums.numel() > 0 ? at::linalg_vector_norm(sums, p) : at::zeros({}, sums.options());
}

void merge_pieces(std::span<const Table> tables, std::span<Pieces> by_table,
                  BackgroundWork* background) {
  std::vector<std::pair<size_t, Merged>> padded;
  std::vector<at::Tensor> counts;
  for (size_t table = 0; table < tables.size(); ++table) {
    if (Pieces& pieces = by_table[table]; !pieces.empty()) {
      const Groups* groups =
          background != nullptr ? background->groups_of(table, pieces.size()) : nullptr;
      Merged result = merged(tables[table], pieces, groups);
      pieces = {result.piece};
      if (result.count.defined()) {
        counts.push_back(result.count);
        padded.emplace_back(table, std::move(result));
      }
    }
  }
  if (padded.empty()) {
    return;
  }
  const at::Tensor on_host = at::stack(counts).cpu();
  for (const int64_t* count = on_host.const_data_ptr<int64_t>();
       const auto& [table, result] : padded) {
    by_table[table] = {result.first(*count++)};
  }
}

void move_to_table(Piece& piece, const Table& table) {
  Entries& entries = piece.entries;
  for (at::Tensor* tensor : {&entries.rows, &entries.offsets, &entries.weights, &piece.values}) {
    if (tensor->defined()) {
      *tensor = tensor->is_floating_point() ? tensor->to(table.math_options())
                                            : tensor->to(table.device());
    }
  }
}

void update_tables(std::span<Table> tables, std::vector<Pieces> by_table, at::Device device,
                   BackgroundWork* background) {
  // The device's fault flag blocks its own kernels, but not what the host is about to change.
  if (std::ranges::any_of(tables, [](const Table& table) {
        return table.config().on_host || table.config().dynamic;
      })) {
    check(device);
  }
  std::vector<std::vector<GradientSource>> sources(tables.size());
  std::unordered_map<at::Device, std::vector<UpdateJob>> jobs;
  for (size_t i = 0; i < tables.size(); ++i) {
    Table& table = tables[i];
    Pieces& pieces = by_table[i];
    if (pieces.empty() || table.config().frozen) {
      continue;
    }
    if (table.config().dynamic) {
      std::vector<Entries*> features(pieces.size());
      std::ranges::transform(pieces, features.begin(), [](Piece& piece) { return &piece.entries; });
      table.admit(features);
    }
    const Groups* ready = nullptr;
    if (table.updates_every_row()) {
      pieces.push_back(
          {every_row(table), at::zeros({1, table.config().dim}, table.math_options())});
    } else if (background != nullptr) {
      ready = background->groups_of(i, pieces.size());
    }
    sources[i] = sources_of(pieces);
    jobs[table.device()].push_back({{sources[i], table.rows(), table.config().dim, ready},
                                    table.view_for_update(),
                                    &table.optimizer()});
  }
  for (const auto& [where, on_device] : jobs) {
    launch(where, UpdateArgs{on_device, at::get_num_threads()});
  }
}

void Gradients::collect(const at::Tensor& variable, const Batch& batch,
                        std::span<const at::Tensor> upstream) {
  // What is kept is later scaled in place, maybe outside the mode that backward runs in.
  const c10::InferenceMode normal_tensors(false);
  const at::NoGradGuard no_grad;
  const std::lock_guard lock(mutex_);
  follow_variable(variable);
  refuse_neglect();
  refuse_endless_growth();
  if (!variable.grad().defined()) {
    variable.mutable_grad() = at::empty_like(variable);
  }
  if (is_empty()) {
    variable.grad().fill_(kProbe);
  }
  copy_pieces(variable.grad(), batch, upstream);
  variable_version_ = variable._version();

  background_ = ++passes_ == 1 ? batch.background : nullptr;
  if (passes_ % kPassesPerMerge == 0) {
    merge_pieces(tables_, by_table_);
  }
}

void Gradients::note_passed_over() {
  const std::lock_guard lock(mutex_);
  was_passed_over_ |= !is_empty();
}

void Gradients::refuse_neglect() {
  missed_steps_ += std::exchange(was_passed_over_, false);
  TORCH_CHECK(
      expects_updates_ || (missed_steps_ < kMostMissedSteps && passes_ < kPassesBeforeLimit),
      "Embedding: nothing applies the tables' gradients, so the tables have never moved. "
      "Give the module's variable to an optimizer, as model.parameters() does, or call "
      "apply_gradients() after backward. If their first update comes later, call "
      "apply_gradients() once before the loop. If they should not train, freeze them.");
}

void Gradients::begin_step(const at::Tensor& variable) {
  expect_updates();
  if (was_returned_.exchange(false) && variable.grad().defined()) {
    const std::lock_guard lock(mutex_);
    follow_variable(variable);
    TORCH_CHECK(!is_empty(),
                "Embedding: torch.autograd.grad cannot return the tables' gradients, so this step "
                "would leave them out. Call loss.backward(inputs=parameters) instead.");
  }
}

void Gradients::refuse_endless_growth() const {
  for (size_t i = 0; i < tables_.size() && passes_ >= kPassesBeforeLimit; ++i) {
    const Table& table = tables_[i];
    if (table.config().dynamic && !by_table_[i].empty()) {
      const int64_t ids = by_table_[i].front().entries.rows.numel();
      TORCH_CHECK(ids <= std::max(table.rows(), kIdsAlwaysAllowed), "Embedding: table \"",
                  table.config().name, "\" holds the gradients of ", ids, " ids from ", passes_,
                  " lookups, and takes no more. Call apply_gradients() or zero_grad().");
    }
  }
}

void Gradients::copy_pieces(const at::Tensor& probe, const Batch& batch,
                            std::span<const at::Tensor> upstream) {
  std::unordered_map<at::Device, std::vector<CollectJob>> jobs;
  Presums presums;
  std::vector<at::Tensor> strided;
  std::vector<std::pair<size_t, Piece>> pieces;
  strided.reserve(upstream.size());
  pieces.reserve(upstream.size());
  // The nth pass gets 1 / (n (n + 1)) of the range, so no sum over any number of passes overflows.
  const double room_of_pass = 1 / ((passes_ + 1.0) * (passes_ + 2.0));
  for (size_t i = 0; i < upstream.size(); ++i) {
    if (!upstream[i].defined()) {
      continue;
    }
    const Lookup& lookup = batch.lookups[i];
    const Table& table = tables_[lookup.table];
    const int64_t dim = table.config().dim;
    const int64_t count = lookup.entries.bags();
    const bool can_keep = !upstream[i].is_inference() && is_ours_alone(upstream[i]);
    const at::Tensor& rows = strided.emplace_back(as_rows(upstream[i], count, dim));
    const double room = room_of_pass / static_cast<double>(upstream.size());
    if (Presums::suits(table, lookup.entries)) {
      Piece& piece = pieces.emplace_back(lookup.table, Piece{lookup.entries, rows}).second;
      presums.add(table, piece.entries, piece.values, room);
      continue;
    }
    const at::Tensor values = can_keep ? rows : empty_output({count, dim}, table.math_options());
    const auto most_terms = static_cast<double>(lookup.entries.rows.numel() + 1);
    jobs[table.device()].push_back({lookup.entries.view(), table.config().combiner,
                                    dtype_of(values), input_of(rows), rows.stride(0), dim,
                                    room / most_terms, output_of(values)});
    pieces.emplace_back(lookup.table, Piece{lookup.entries, values});
  }
  for (const auto& [device, on_device] : jobs) {
    const at::Tensor number = probe.to(device);
    launch(device, CollectArgs{on_device, probe_in(number)});
    if (!number.is_same(probe)) {
      probe.copy_(number);
    }
  }
  if (presums.launch()) {
    probe.fill_(INFINITY);
  }
  for (auto& [table, piece] : pieces) {
    by_table_[table].push_back(std::move(piece));
  }
}

bool Gradients::may_be_rescaled(const at::Tensor& variable) {
  const at::Tensor& probe = variable.grad();
  // A GPU is not asked for the number. There, zeroing it leaves gradients of zero.
  if (is_empty() || (probe.defined() && !probe.is_cpu())) {
    return !is_empty();
  }
  const double known = probe.defined() ? probe.item<double>() : 0;
  if (known == 0) {
    was_passed_over_ = true;
    forget();
  }
  return known != 0 && known != kProbe;
}

void Gradients::rescale(const at::Tensor& variable, const at::Tensor& probe,
                        std::span<const Pieces> by_table, Fault* fault) const {
  std::unordered_map<at::Device, std::vector<RescaleJob>> jobs{{probe.device(), {}}};
  const auto add = [&](const at::Tensor& values) {
    jobs[values.device()].push_back({dtype_of(values), output_of(values), values.numel()});
  };
  for (const Piece& piece : std::views::join(by_table)) {
    add(piece.values);
  }
  if (factor_since_handover_.defined()) {
    add(factor_since_handover_);
  }
  // If a dense optimizer has stepped the variable, Nesterov SGD has added its momentum to the
  // gradient.
  const double most = variable._version() != variable_version_ ? 1 : INFINITY;
  for (const auto& [device, on_device] : jobs) {
    const at::Tensor number = probe.to(device);
    launch(device, RescaleArgs{on_device, probe_in(number), most,
                               device == probe.device() ? fault : nullptr});
  }
}

void Gradients::follow_variable(const at::Tensor& variable) {
  if (may_be_rescaled(variable)) {
    rescale(variable, variable.grad(), by_table_, /*fault=*/nullptr);
    reset_probe(variable.grad());
  }
}

void Gradients::apply(const at::Tensor& variable) {
  const std::lock_guard lock(mutex_);
  const bool rescales = may_be_rescaled(variable);
  // Whether the step is taken or refused, the next one starts afresh.
  const at::Tensor probe = std::exchange(variable.mutable_grad(), {});
  if (is_empty()) {
    return;
  }
  const std::shared_ptr<BackgroundWork> background = background_;
  std::vector<Pieces> by_table = std::exchange(by_table_, std::vector<Pieces>(tables_.size()));
  forget();
  if (rescales) {
    raise_faults(probe.device(), {"Embedding.apply_gradients", "the gradient"},
                 [&](Fault* fault) { rescale(variable, probe, by_table, fault); });
  }
  update_tables(tables_, std::move(by_table), variable.device(), background.get());
}

void Gradients::scale(const at::Tensor& variable, const at::Tensor& factor) {
  const std::lock_guard lock(mutex_);
  if (variable.grad().defined()) {
    variable.grad().mul_(factor.to(variable.device()));
    follow_variable(variable);  // At once, since a dense optimizer may overwrite the number.
  }
}

void Gradients::clamp(const at::Tensor& variable, optim::Interval range) {
  const std::lock_guard lock(mutex_);
  follow_variable(variable);
  merge_pieces(tables_, by_table_, std::exchange(background_, nullptr).get());
  for (const Piece& piece : std::views::join(by_table_)) {
    piece.values.clamp_(range.low, range.high);
  }
}

void Gradients::move_to_tables(const at::Tensor& variable) {
  const std::lock_guard lock(mutex_);
  background_.reset();
  for (size_t table = 0; table < tables_.size(); ++table) {
    for (Piece& piece : by_table_[table]) {
      move_to_table(piece, tables_[table]);
    }
  }
  for (at::Tensor* number : {&variable.mutable_grad(), &factor_since_handover_}) {
    if (number->defined()) {
      *number = number->to(variable.options());
    }
  }
}

std::vector<at::Tensor> Gradients::norms(const at::Tensor& variable, double p) {
  const std::lock_guard lock(mutex_);
  follow_variable(variable);
  std::vector<at::Tensor> result;
  for (size_t table = 0; table < tables_.size(); ++table) {
    if (!by_table_[table].empty()) {
      result.push_back(merged_norm(tables_[table], by_table_[table], p, groups_of(table))
                           .to(variable.options()));
    }
  }
  if (!is_empty()) {
    result.push_back((variable.grad() - kProbe).squeeze());  // Zero, or infinity after an overflow.
  }
  return result;
}

Gradients::Handover Gradients::hand_over(const at::Tensor& variable, int64_t divisor) {
  const std::lock_guard lock(mutex_);
  follow_variable(variable);
  Handover handover{std::vector<std::optional<Piece>>(tables_.size())};
  if (is_empty()) {
    return handover;
  }
  merge_pieces(tables_, by_table_, std::exchange(background_, nullptr).get());
  for (size_t table = 0; table < tables_.size(); ++table) {
    for (Piece& piece : std::exchange(by_table_[table], {})) {
      handover.by_table[table].emplace(std::move(piece)).values.div_(divisor);
    }
  }
  handover.overflowed = !std::isfinite(variable.grad().item<double>());
  const at::Tensor factor = std::exchange(factor_since_handover_, at::ones({}, variable.options()));
  handover.factor = factor.defined() ? factor.item<double>() : 0;
  return handover;
}

void Gradients::reset_variable(const at::Tensor& variable) {
  const std::lock_guard lock(mutex_);
  if (!is_empty() && variable.grad().defined()) {
    reset_probe(variable.grad());
  }
}

const Groups* Gradients::groups_of(size_t table) const {
  return background_ ? background_->groups_of(table, by_table_[table].size()) : nullptr;
}

void Gradients::clear(const at::Tensor& variable) {
  const std::lock_guard lock(mutex_);
  was_passed_over_ |= !is_empty();
  forget();
  variable.mutable_grad().reset();
}

void Gradients::forget() {
  for (Pieces& pieces : by_table_) {
    pieces.clear();
  }
  background_.reset();
  factor_since_handover_.reset();
  passes_ = 0;
}

}  // namespace sparseloom
