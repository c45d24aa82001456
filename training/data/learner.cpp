#include "training/data/learner.h"

#include <algorithm>
#include <numeric>

#include "training/data/owners.h"
#include "training/data/pretrained_file.h"

namespace sparseloom::training {
namespace {

/// A history repeats the ids of another feature if that reads its column into its table.
bool repeats_ids(const FeatureSpec& feature, const DataSpec& spec) {
  return feature.type == FeatureType::kHistory &&
         std::ranges::any_of(spec.features, [&](const FeatureSpec& other) {
           return other.type == FeatureType::kId && other.columns == feature.columns &&
                  other.info.table == feature.info.table;
         });
}

std::span<const int32_t> ids_of(const Column& column, int32_t row) {
  const std::span ids(column.ids);
  return column.offsets.empty()
             ? ids.subspan(row, 1)
             : ids.subspan(column.offsets[row], column.offsets[row + 1] - column.offsets[row]);
}

/// Ids and classes are counted before it is known how many there are.
template <typename Count>
Count& count_of(std::vector<Count>& counts, size_t index) {
  if (index >= counts.size()) {
    counts.resize(index + 1);
  }
  return counts[index];
}

}  // namespace

Learner::Learner(Encoding& encoding, const Encoding* former)
    : encoding_(encoding),
      former_(former),
      spec_(encoding.spec),
      sightings_{{}, ClassFinder(spec_.label.task)},
      ids_(spec_.tables.size()),
      frequent_ids_(spec_.tables.size()),
      quantiles_(spec_.features.size()) {
  for (const FeatureSpec& feature : spec_.features) {
    moments_.emplace_back(feature.number_count());
  }
}

bool Learner::has_vocabulary(const FeatureSpec& feature) const {
  return feature.type != FeatureType::kNumber && feature.type != FeatureType::kBuckets &&
         spec_.tables[feature.info.table].hash_buckets == 0;
}

void Learner::observe(const Rows& rows) {
  // In a graph, the features of every node take part in training.
  const auto positions = positions_where(
      rows.size, [&](int32_t row) { return spec_.graph || rows.splits[row] == Split::kTrain; });
  observed_[Side::kRow] += std::ssize(positions);
  for (size_t index = 0; index < spec_.features.size(); ++index) {
    observe_feature(index, rows, positions);
    if (&spec_.features[index] == owned_feature(spec_)) {
      observe_owners(index, rows);
    }
  }
  for (size_t row = 0; row < rows.labels.size(); ++row) {
    const bool trains = rows.splits[row] == Split::kTrain;
    if (spec_.label.has_classes() && rows.splits[row] != kNoSplit) {
      ++count_of(trains ? class_counts_ : held_out_counts_, static_cast<size_t>(rows.labels[row]));
    } else if (trains) {
      label_moments_.add(rows.labels[row]);
    }
  }
}

void Learner::observe(const Rows& rows, Side side, std::span<const int64_t> counts) {
  const auto positions = positions_where(rows.size, [&](int32_t row) { return counts[row] > 0; });
  observed_[side] += std::ssize(positions);
  for (size_t index = 0; index < spec_.features.size(); ++index) {
    if (spec_.features[index].info.side == side) {
      observe_feature(index, rows, positions, counts);
    }
  }
}

/// Rows of every split count. Which class is positive is not known yet, so `order` holds the class.
void Learner::observe_owners(size_t index, const Rows& rows) {
  const Column& column = rows.features[index];
  for (int32_t row = 0; row < rows.size; ++row) {
    const int32_t label = spec_.label.has_classes() ? static_cast<int32_t>(rows.labels[row]) : 0;
    for (const int32_t item : ids_of(column, row)) {
      if (column.users[row] != 0) {
        encoding_.features[index].events.push_back({column.users[row], 0, label, item});
      }
    }
  }
}

void Learner::observe_feature(size_t index, const Rows& rows, std::span<const int32_t> positions,
                              std::span<const int64_t> repeats) {
  const FeatureSpec& feature = spec_.features[index];
  const Column& column = rows.features[index];
  if (has_vocabulary(feature) && !repeats_ids(feature, spec_)) {
    std::vector<int32_t>& counts = ids_[feature.info.table];
    const int64_t enough = spec_.tables[feature.info.table].min_count;
    int32_t& frequent = frequent_ids_[feature.info.table];
    while (frequent < std::ssize(counts) && counts[frequent] >= enough) {
      ++frequent;
    }
    const auto count = [&, first = frequent](std::span<const int32_t> ids, int64_t times) {
      for (const int32_t id : ids) {
        if (id >= first && count_of(counts, id) < enough) {
          counts[id] = static_cast<int32_t>(std::min(counts[id] + times, enough));
        }
      }
    };
    if (std::ssize(positions) == rows.size && repeats.empty()) {
      count(column.ids, 1);
    } else {
      for (const int32_t row : positions) {
        count(ids_of(column, row), repeats.empty() ? 1 : repeats[row]);
      }
    }
  }
  if (feature.type == FeatureType::kHistory) {
    auto& events = encoding_.features[index].events;
    for (const int32_t row : positions) {
      if (const auto item = ids_of(column, row); !item.empty() && column.users[row] != 0) {
        events.push_back(
            {column.users[row], rows.times[row], static_cast<int32_t>(events.size()), item[0]});
      }
    }
  }
  const size_t width = column.raw_numbers.size() / rows.size;
  for (const int32_t row : width > 0 ? positions : positions.first(0)) {
    const double* values = &column.raw_numbers[row * width];
    if (feature.type == FeatureType::kNumber) {
      for (Moments& moments : moments_[index]) {
        moments.add(*values++);
      }
    } else if (!std::isnan(*values)) {
      quantiles_[index].add(*values);
    }
  }
}

void Learner::finish(Sightings sightings) {
  sightings_ = std::move(sightings);
  class_counts_.resize(sightings_.labels.classes().size());
  held_out_counts_.resize(sightings_.labels.classes().size());
  for (size_t table = 0; table < ids_.size(); ++table) {
    ids_[table].resize(sightings_.ids[table].size());
    finish_table(table);
  }
  finish_labels();
  for (size_t index = 0; index < spec_.features.size(); ++index) {
    finish_feature(index);
  }
  encoding_.describe();
}

/// An id with a vector needs no training rows.
void Learner::keep_pretrained_ids(size_t table, Vocabulary& seen) {
  const TableSpec& spec = spec_.tables[table];
  if (spec.pretrained.empty() || spec.hash_buckets > 0) {
    return;
  }
  const std::string key = concat("tables.", spec.name, ".pretrained");
  const int32_t in_data = seen.size();
  bool has_match = in_data == 0;
  for_each_pretrained(spec.pretrained, key, {}, [&](const Block&, auto ids) {
    for (const std::string_view id : ids) {
      if (id != kUnseenId) {
        const int32_t index = seen.add(id);
        count_of(ids_[table], index) = static_cast<int32_t>(spec.min_count);
        has_match |= index < in_data;
      }
    }
  });
  if (!has_match) {
    throw UserError(key, ": ", spec.pretrained, " has none of the training rows' ids, such as ",
                    quote(seen[0]));
  }
}

void Learner::finish_table(size_t table) {
  Vocabulary seen = std::exchange(sightings_.ids[table], {});
  std::vector<int32_t>& ids = ids_[table];
  keep_pretrained_ids(table, seen);
  if (former_ != nullptr) {
    encoding_.vocabularies[table] = former_->vocabularies[table];
  }
  const auto kept = positions_where(seen.size(), [&](int32_t id) {
    return ids[id] >= spec_.tables[table].min_count ||
           (former_ != nullptr &&
            former_->vocabularies[table].find(seen[id]) != Vocabulary::kUnknown);
  });
  if (former_ == nullptr && std::ssize(kept) == seen.size() && !spec_.tables[table].padding_id) {
    encoding_.vocabularies[table] = std::move(seen);
    std::iota(ids.begin(), ids.end(), 1);
    frequent_ids_[table] = static_cast<int32_t>(ids.size());
    return;
  }
  frequent_ids_[table] = 0;
  std::ranges::fill(ids, 0);
  if (const std::optional<std::string>& padding = spec_.tables[table].padding_id) {
    // It keeps a row of its own, however rare it is in training.
    const int32_t row = encoding_.vocabularies[table].add(*padding) + 1;
    if (const int32_t id = seen.find(*padding); id != Vocabulary::kUnknown) {
      ids[id] = row;
    }
  }
  constexpr size_t kTextsAtOnce = 4096;
  for (size_t first = 0; first < kept.size(); first += kTextsAtOnce) {
    std::vector<std::string_view> texts(std::min(kTextsAtOnce, kept.size() - first));
    for (size_t i = 0; i < texts.size(); ++i) {
      texts[i] = seen[kept[first + i]];
    }
    for (size_t i = first; const int32_t index : encoding_.vocabularies[table].add_all(texts)) {
      ids[kept[i++]] = index + 1;
    }
  }
}

void Learner::finish_feature(size_t index) {
  const FeatureSpec& feature = spec_.features[index];
  FeatureEncoding& learned = encoding_.features[index];
  const int64_t table = feature.info.table;
  if (!feature.user_column.empty()) {
    finish_events(index);
  } else if (former_ != nullptr) {
    learned = former_->features[index];
    encoding_.always_present[index] = former_->always_present[index];
  } else if (feature.type == FeatureType::kNumber) {
    for (const Moments& moments : moments_[index]) {
      if (feature.missing_flag && moments.count() == observed_[feature.info.side]) {
        encoding_.always_present[index].push_back(static_cast<int32_t>(learned.scales.size()));
      }
      // Nothing was learned about a constant column, so other values of it count for nothing.
      const double stddev = moments.stddev() > 0 ? moments.stddev() : INFINITY;
      learned.scales.push_back(feature.standardize ? FeatureEncoding::Scale{moments.mean(), stddev}
                                                   : FeatureEncoding::Scale{});
    }
  } else if (feature.type == FeatureType::kBuckets) {
    learned.boundaries = quantiles_[index].boundaries(feature.buckets);
    const size_t count = learned.boundaries.size() + 1;
    const bool is_hashed = spec_.tables[table].hash_buckets > 0;
    for (size_t bucket = 0; bucket <= count; ++bucket) {
      const std::string id =
          concat(feature.info.name, "=", bucket < count ? concat("bucket ", bucket) : "missing");
      if (!is_hashed &&
          (bucket < count || quantiles_[index].count() < observed_[feature.info.side])) {
        encoding_.vocabularies[table].add(id);
      }
      learned.bucket_rows.push_back(encoding_.rows_of(table, std::array{std::string_view(id)})[0]);
    }
  }
}

void Learner::finish_events(size_t index) {
  using Event = FeatureEncoding::Event;
  const FeatureSpec& feature = spec_.features[index];
  const bool is_history = feature.type == FeatureType::kHistory;
  std::vector<Event>& events = encoding_.features[index].events;
  const std::span<const Event> earlier =
      former_ != nullptr ? former_->features[index].events : std::span<const Event>();
  if (!is_history && spec_.label.has_classes()) {
    // What was shown and passed over is not the user's.
    std::erase_if(events, [&](const Event& event) { return class_numbers_[event.order] != 1; });
  }
  for (Event& event : events) {
    event.item = has_vocabulary(feature) ? ids_[feature.info.table][event.item] : event.item;
    event.order = is_history ? event.order + static_cast<int32_t>(earlier.size()) : 0;
  }
  if (!earlier.empty()) {
    // Today's files may have some of yesterday's rows again.
    const auto row_of = [](const Event& event) {
      return std::tuple(event.user, event.time, event.item);
    };
    std::ranges::sort(events, {}, row_of);
    const int64_t today = std::ssize(events);
    for (const Event& event : earlier) {
      if (!std::ranges::binary_search(events.begin(), events.begin() + today, row_of(event), {},
                                      row_of)) {
        events.push_back(event);
      }
    }
  }
  std::sort(events.begin(), events.end());
  events.erase(std::ranges::unique(events).begin(), events.end());
}

void Learner::finish_labels() {
  double mean = label_moments_.mean();
  double stddev = label_moments_.stddev();
  if (spec_.label.has_classes()) {
    // A class must not go missing because a fraction happened to take all of its rows.
    std::vector<int64_t> counts = class_counts_;
    for (size_t i = 0; i < counts.size() && spec_.split_column.empty(); ++i) {
      counts[i] = std::max<int64_t>(counts[i], held_out_counts_[i] > 0 ? 1 : 0);
    }
    encoding_.classes = former_ != nullptr
                            ? former_->classes
                            : choose_classes(sightings_.labels.classes(), counts, spec_);
    double total = 0, sum = 0, squares = 0;
    for (int32_t i = 0; i < sightings_.labels.classes().size(); ++i) {
      const double number = class_numbers_.emplace_back(
          find_class(encoding_.classes, sightings_.labels.classes()[i], spec_.label.task));
      total += static_cast<double>(class_counts_[i]);
      sum += static_cast<double>(class_counts_[i]) * number;
      squares += static_cast<double>(class_counts_[i]) * number * number;
    }
    mean = sum / total;
    stddev = std::sqrt(std::fmax(squares / total - mean * mean, 0));
  }
  encoding_.schema.label_mean = former_ != nullptr ? former_->schema.label_mean : mean;
  encoding_.schema.label_stddev = former_ != nullptr ? former_->schema.label_stddev : stddev;
}

void Learner::renumber(Rows& rows) const {
  for (size_t index = 0; index < spec_.features.size(); ++index) {
    if (const FeatureSpec& feature = spec_.features[index]; has_vocabulary(feature)) {
      const int32_t frequent = frequent_ids_[feature.info.table];
      for (int32_t& id : rows.features[index].ids) {
        id = id < frequent ? id + 1 : ids_[feature.info.table][id];
      }
    }
  }
  for (size_t row = 0; row < rows.labels.size() && spec_.label.has_classes(); ++row) {
    if (rows.splits[row] == kNoSplit) {
      rows.labels[row] = NAN;
      continue;
    }
    const auto seen = static_cast<int32_t>(rows.labels[row]);
    if (class_numbers_[seen] == Vocabulary::kUnknown) {
      throw UserError(rows.source.at(rows.lines[row]), ", column ", quote(spec_.label.column), ": ",
                      quote(sightings_.labels.classes()[seen]),
                      " is a label that training never saw");
    }
    rows.labels[row] = class_numbers_[seen];
  }
}

}  // namespace sparseloom::training
