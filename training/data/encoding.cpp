#include "training/data/encoding.h"

#include <algorithm>

#include "training/config/load.h"
#include "training/data/statistics.h"
#include "training/io/values/date.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

/// A missing number becomes 0, which is the mean. Its flag, if any, follows all the numbers.
void encode_numbers(const FeatureSpec& feature, const FeatureEncoding& learned,
                    const std::vector<int32_t>& always_present, const Rows& rows, Column& column) {
  const size_t count = feature.number_count();
  column.numbers.assign(rows.size * feature.info.width, 0);
  for (int64_t row = 0; row < rows.size; ++row) {
    float* out = &column.numbers[row * feature.info.width];
    for (size_t i = 0; i < count; ++i) {
      const double value = column.raw_numbers[row * count + i];
      const auto [mean, stddev] = learned.scales[i];
      out[i] = static_cast<float>(zero_if_nan((value - mean) / stddev));
      if (std::isinf(out[i])) {
        throw UserError(rows.source.at(rows.lines[row]), ", column ",
                        quote(feature.columns[i % feature.columns.size()]), ": ", value,
                        " is too far from the training rows' values for float32");
      }
      if (feature.missing_flag) {
        out[count + i] = static_cast<float>(std::isnan(value));
      }
    }
    // The weights of a flag that was never raised have not been trained.
    for (const int32_t i : always_present) {
      out[count + i] = 0;
    }
  }
}

void encode_buckets(const FeatureEncoding& learned, Column& column) {
  const std::vector<double>& boundaries = learned.boundaries;
  for (const double value : column.raw_numbers) {
    const auto bucket = std::ranges::upper_bound(boundaries, value) - boundaries.begin();
    column.ids.push_back(std::isnan(value) ? learned.bucket_rows.back()
                                           : learned.bucket_rows[bucket]);
  }
}

/// The user's items from strictly before the row's time, the latest first.
void encode_history(const FeatureSpec& feature, const FeatureEncoding& learned,
                    const std::vector<double>& times, Column& column) {
  const auto& events = learned.events;
  column.ids.clear();
  column.offsets = {0};
  for (size_t row = 0; row < times.size(); ++row) {
    const uint64_t user = column.users[row];
    auto event = std::ranges::lower_bound(events, std::pair(user, times[row]), {},
                                          [](const auto& e) { return std::pair(e.user, e.time); });
    for (int64_t taken = 0;
         taken < feature.length && event != events.begin() && std::prev(event)->user == user;
         ++taken) {
      column.ids.push_back((--event)->item);
    }
    column.offsets.push_back(std::ssize(column.ids));
  }
}

/// Format 1 has "7.0" and "7" as two ids, of which either stands in for the other.
int32_t find_respelled(const Vocabulary& vocabulary, std::string_view id) {
  if (is_integer(id)) {
    return vocabulary.find(std::string(id) + ".0");
  }
  return id.ends_with(".0") ? vocabulary.find(without_zero_fraction(id)) : Vocabulary::kUnknown;
}

/// What is stored in front of the rest, since the spec has to exist first.
struct Preamble {
  std::string settings;
  Task task = Task::kUnlabeled;
  std::vector<FeatureKind> kinds;

  void fields(auto& archive) { archive(settings, task, kinds); }
};

/// Format 1 stored the numbers of a time column as they were written.
Clock put_on_clock(std::vector<FeatureEncoding>& features) {
  Clock clock;
  for (FeatureEncoding& feature : features) {
    auto& events = feature.events;
    if (events.empty()) {
      continue;
    }
    const Notation notation = likely_notation(events[0].time);
    const auto fits = [&](const auto& event) { return likely_notation(event.time) == notation; };
    if (notation == Notation::kNone || notation == Notation::kDays ||
        !std::ranges::all_of(events, fits)) {
      return {Clock::Kind::kCounts};
    }
    clock = {Clock::Kind::kDates, notation};
  }
  for (FeatureEncoding& feature : features) {
    for (FeatureEncoding::Event& event : feature.events) {
      event.time = seconds_of(moment_of(event.time, clock.notation).value_or(Moment{}));
    }
  }
  return clock;
}

}  // namespace

Encoding::Encoding(DataSpec data_spec)
    : spec(std::move(data_spec)),
      vocabularies(spec.tables.size()),
      features(spec.features.size()),
      always_present(spec.features.size()) {}

std::vector<int32_t> Encoding::rows_of(int64_t table, std::span<const std::string_view> ids) const {
  if (const uint64_t buckets = spec.tables[table].hash_buckets; buckets > 0) {
    std::vector<int32_t> rows(ids.size());
    std::ranges::transform(ids, rows.begin(), [&](std::string_view id) {
      return static_cast<int32_t>((static_cast<__uint128_t>(hash_bytes(id)) * buckets) >> 64);
    });
    return rows;
  }
  std::vector<int32_t> rows = vocabularies[table].find_all(ids);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (rows[i] == Vocabulary::kUnknown && spec.spelling.is_format_1) {
      rows[i] = find_respelled(vocabularies[table], ids[i]);
    }
    ++rows[i];
  }
  return rows;
}

void Encoding::encode(Rows& rows, Side side) const {
  for (size_t i = 0; i < features.size(); ++i) {
    const FeatureSpec& feature = spec.features[i];
    Column& column = rows.features[i];
    if (feature.info.side != side) {
      continue;
    }
    if (feature.type == FeatureType::kNumber) {
      encode_numbers(feature, features[i], always_present[i], rows, column);
    } else if (feature.type == FeatureType::kBuckets) {
      encode_buckets(features[i], column);
    } else if (feature.type == FeatureType::kHistory) {
      encode_history(feature, features[i], rows.times, column);
    }
    column.raw_numbers.clear();
    column.users.clear();
  }
  rows.times.clear();
  rows.lines.clear();
  rows.source = {};
}

void Encoding::describe() {
  schema = {.label_mean = schema.label_mean,
            .label_stddev = schema.label_stddev,
            .has_groups = !spec.group_column.empty(),
            .has_graph = spec.graph.has_value(),
            .has_log = spec.log.has_value(),
            .sequence_length = spec.log && spec.log->is_ordered ? spec.log->length : 0,
            .is_format_1 = spec.spelling.is_format_1};
  for (const FeatureSpec& feature : spec.features) {
    const auto is_twin = [&](const FeatureSpec& other) {
      return other.type == feature.type && other.columns == feature.columns &&
             other.info.side == feature.info.side;
    };
    schema.features.emplace_back(feature.info).first_twin =
        std::ranges::find_if(spec.features, is_twin) - spec.features.begin();
  }
  for (size_t i = 0; i < spec.tables.size(); ++i) {
    const int64_t buckets = spec.tables[i].hash_buckets;
    schema.tables.push_back(
        {spec.tables[i].name, buckets > 0 ? buckets : vocabularies[i].size() + 1, buckets > 0});
    if (const std::optional<std::string>& padding = spec.tables[i].padding_id) {
      schema.tables.back().padding_row = vocabularies[i].find(*padding) + 1;
    }
  }
  for (int32_t i = 0; i < classes.size(); ++i) {
    schema.classes.emplace_back(classes[i]);
  }
  if (spec.label.threshold && spec.label.task != Task::kRegression) {
    schema.classes = {"0", "1"};
  }
}

void Encoding::set_identity() {
  identity = hash_bytes(ArchiveWriter::bytes_of(vocabularies, features, classes, nodes, edges,
                                                schema.label_mean, schema.label_stddev));
  if (log) {
    identity = log->digest(identity);
  }
}

RecordFile::Place Encoding::save(RecordFile& file) const {
  Preamble preamble{spec.settings, spec.label.task};
  for (const FeatureSpec& feature : spec.features) {
    preamble.kinds.push_back(feature.info.kind);
  }
  const RecordFile::Place learned =
      file.append(vocabularies, features, classes, nodes, edges, schema.label_mean,
                  schema.label_stddev, conventions);
  const RecordFile::Place of_log = log ? log->save(file) : RecordFile::Place{};
  return file.append(preamble, learned, spec.spelling.is_format_1, clock, always_present,
                     pretrained, identity, of_log);
}

Encoding Encoding::load(const RecordFile& file, const RecordFile::Place& place) {
  Preamble preamble;
  RecordFile::Place learned;
  bool is_format_1 = true;
  const std::unique_ptr<char[]> bytes = file.read_bytes(place);
  ArchiveReader record({bytes.get(), static_cast<size_t>(place.size)});
  record(preamble, learned);
  if (file.version() > 1) {
    record(is_format_1);
  }
  Encoding result(
      DataSpec(parse_json(preamble.settings, "stored settings"), preamble.task, is_format_1));
  for (size_t i = 0; i < result.spec.features.size(); ++i) {
    result.spec.features[i].info.kind = preamble.kinds.at(i);
  }
  file.read(learned, result.vocabularies, result.features, result.classes, result.nodes,
            result.edges, result.schema.label_mean, result.schema.label_stddev, result.conventions);
  if (file.version() > 1) {
    RecordFile::Place of_log;
    record(result.clock, result.always_present, result.pretrained, result.identity, of_log);
    if (result.spec.log) {
      result.log = std::make_shared<Log>(Log::load(file, of_log));
    }
  } else {
    result.clock = put_on_clock(result.features);
    result.identity = learned.checksum;
  }
  result.describe();
  return result;
}

}  // namespace sparseloom::training
