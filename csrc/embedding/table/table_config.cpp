#include <c10/util/StringUtil.h>
#include <sparseloom/table_config.h>

#include "csrc/embedding/table/table.h"

namespace sparseloom {
namespace {

constexpr int64_t kMaxDim = int64_t{1} << 20;
constexpr int64_t kMaxElements = int64_t{1} << 44;

void check_config(const TableConfig& config) {
  const std::string table = "table \"" + config.name + "\": ";
  TORCH_CHECK(config.dim >= 1 && config.dim <= kMaxDim, table, "dim must be from 1 to ", kMaxDim,
              ", but is ", config.dim);
  const int64_t fewest = config.dynamic ? 0 : 1;
  TORCH_CHECK(
      config.vocabulary_size >= fewest && config.vocabulary_size <= kMaxElements / config.dim,
      table, "vocabulary_size must be from ", fewest, " to ", kMaxElements / config.dim,
      ", but is ", config.vocabulary_size);
  check_table_dtype(config.name, config.dtype);
  optim::check(*config.optimizer);
  const double scale = config.initializer.scale.value_or(0);
  TORCH_CHECK(std::isfinite(config.initializer.mean) && std::isfinite(scale) && scale >= 0, table,
              "the initializer needs a finite mean and a finite scale of at least 0, but has ",
              config.initializer.mean, " and ", scale);
  if (config.dynamic) {
    TORCH_CHECK(!config.hashed && !config.allocator && !config.pretrained.defined(), table,
                "a dynamic table cannot be hashed, mapped or pretrained");
    TORCH_CHECK(config.dynamic->admit_after >= 1, table, "admit_after must be at least 1, but is ",
                config.dynamic->admit_after);
    TORCH_CHECK(config.dynamic->capacity.value_or(1) >= 1, table,
                "capacity must be at least 1, but is ", *config.dynamic->capacity);
  }
  const std::array shape{config.vocabulary_size, config.dim};
  TORCH_CHECK(!config.pretrained.defined() || config.pretrained.sizes().equals(shape), table,
              "pretrained weights must have shape ", at::IntArrayRef(shape), ", but have ",
              config.pretrained.sizes());
}

}  // namespace

Combiner combiner_named(std::string_view name) {
  TORCH_CHECK(name == "sum" || name == "mean" || name == "sqrtn",
              "combiner must be sum, mean or sqrtn, but is \"", name, "\"");
  return name == "sum" ? Combiner::Sum : name == "mean" ? Combiner::Mean : Combiner::Sqrtn;
}

Placement placement_named(std::string_view name) {
  constexpr std::array kNames{"auto", "replicated", "whole", "rows"};
  const auto* found = std::ranges::find(kNames, name);
  TORCH_CHECK(found != kNames.end(), "a placement must be one of ", c10::Join(", ", kNames),
              ", but is \"", name, "\"");
  return static_cast<Placement>(found - kNames.begin());
}

void check_table_dtype(const std::string& table, at::ScalarType dtype) {
  TORCH_CHECK(
      dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 || dtype == at::kHalf,
      "table \"", table, "\": dtype must be float32, float64, bfloat16 or float16, but is ", dtype);
}

TableConfig checked_table(TableConfig config, const optim::Optimizer& default_optimizer) {
  config.optimizer = config.optimizer.value_or(default_optimizer);
  config.on_host = config.on_host || config.allocator;
  check_config(config);
  return config;
}

}  // namespace sparseloom
