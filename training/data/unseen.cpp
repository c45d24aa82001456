#include "training/data/unseen.h"

#include <algorithm>

#include "training/io/storage/hash.h"

namespace sparseloom::training {
namespace {

/// In an epoch. Fewer leave the row to chance, and more cost the known ids for nothing.
constexpr double kHiddenRows = 500;

}  // namespace

IdHider::IdHider(const Schema& schema, std::vector<double> rates)
    : rates_(std::move(rates)), features_(schema.features) {
  for (const FeatureInfo& feature : schema.features) {
    padding_rows_.push_back(
        feature.table < 0 ? 0 : schema.tables[feature.table].padding_row.value_or(0));
  }
}

void IdHider::hide(Batch& batch, std::span<const int32_t> places, uint64_t seed, Side side) const {
  for (size_t i = 0; i < rates_.size(); ++i) {
    if (rates_[i] == 0 || features_[i].side != side) {
      continue;
    }
    const FeatureValues& values = batch.features[i];
    auto* ids = values.ids.mutable_data_ptr<int64_t>();
    const int64_t* offsets =
        values.offsets.defined() ? values.offsets.const_data_ptr<int64_t>() : nullptr;
    const auto threshold = static_cast<uint64_t>(rates_[i] * 0x1p64);
    const uint64_t key = Random(seed, features_[i].first_twin).next();
    for (int64_t row = 0; row < std::ssize(places); ++row) {
      uint64_t counter = key + (static_cast<uint64_t>(places[row]) << 32);
      const int64_t end = offsets != nullptr ? offsets[row + 1] : row + 1;
      for (int64_t at = offsets != nullptr ? offsets[row] : row; at < end; ++at) {
        if (mix_bits(counter++) < threshold && ids[at] != padding_rows_[i]) {
          ids[at] = 0;
        }
      }
    }
  }
}

std::vector<double> read_unseen_rates(const Node& config, const DataSpec& spec,
                                      int64_t training_rows) {
  const double usual =
      spec.spelling.is_format_1 ? 0 : std::clamp(kHiddenRows / training_rows, 0.005, 0.1);
  const Node loss = config["loss"];
  const std::string target = loss.is_object() && !spec.log ? loss["item"].text_or("") : "";
  std::vector<double> rates;
  for (const FeatureSpec& feature : spec.features) {
    const TableSpec* table = feature.info.table < 0 ? nullptr : &spec.tables[feature.info.table];
    const bool has_unseen = table != nullptr && table->hash_buckets == 0;
    rates.push_back(has_unseen && feature.info.name != target
                        ? config["tables"][table->name]["unseen_rate"].number_or(usual, 0, 0.9)
                        : 0);
  }
  return rates;
}

}  // namespace sparseloom::training
