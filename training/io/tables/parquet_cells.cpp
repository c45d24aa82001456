#include "training/io/tables/parquet_cells.h"

#include <arrow/array.h>
#include <arrow/compute/cast.h>
#include <arrow/extension_type.h>
#include <arrow/util/decimal.h>

#include <algorithm>
#include <array>

#include "training/io/tables/arrow_status.h"
#include "training/io/values/date.h"
#include "training/io/values/words.h"

namespace sparseloom::training {
namespace {

constexpr int64_t kDayMicroseconds = 86400 * kMicroseconds;
constexpr int32_t kUuidBytes = 16;

/// All that a double holds exactly.
constexpr std::array<double, 23> kPowersOfTen = [] {
  std::array<double, 23> powers = {1};
  for (size_t i = 1; i < powers.size(); ++i) {
    powers[i] = 10 * powers[i - 1];
  }
  return powers;
}();

/// The shortest decimal that rounds to the float. A float's 0.7 is then the 0.7 of a CSV, and on
/// the same side of a threshold or a bucket's edge.
double widen(float value) {
  if (value == std::floor(value) || std::isnan(value)) {
    return value;
  }
  // Starts with five or six digits, which no float needs fewer of to be told from the next.
  const int first = std::max(0, 4 - static_cast<int>(std::floor(std::ilogb(value) * 0.30103)));
  for (size_t places = first; places < kPowersOfTen.size(); ++places) {
    const double decimal = std::rint(value * kPowersOfTen[places]) / kPowersOfTen[places];
    if (static_cast<float>(decimal) == value) {
      return decimal;
    }
  }
  return value;
}

std::string uuid_text(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (size_t i = 0; const unsigned char byte : bytes) {
    text.append(i == 4 || i == 6 || i == 8 || i == 10 ? "-" : "");
    text += {kDigits[byte >> 4], kDigits[byte & 15]};
    ++i;
  }
  return text;
}

class Converter {
 public:
  Converter(bool as_text, const std::string& what, ArrayStorage& storage)
      : as_text_(as_text), what_(what), storage_(storage) {}

  std::vector<Cell> convert(const std::shared_ptr<arrow::Array>& values) {
    const arrow::Type::type type = values->type_id();
    if (as_text_ && (arrow::is_temporal(type) || arrow::is_decimal(type))) {
      return texts(*values);
    }
    switch (type) {
      case arrow::Type::BOOL:
        return each<arrow::BooleanArray>(*values, Cell::of_boolean);
      case arrow::Type::UINT64:
        return each<arrow::UInt64Array>(*values, [&](uint64_t value) {
          return value > INT64_MAX ? kept(std::to_string(value)) : Cell::of_integer(value);
        });
      case arrow::Type::HALF_FLOAT:
      case arrow::Type::FLOAT:
      case arrow::Type::DOUBLE:
        return reals(*values);
      case arrow::Type::DECIMAL32:
      case arrow::Type::DECIMAL64:
      case arrow::Type::DECIMAL128:
        return decimals(*values);
      case arrow::Type::DATE32:
      case arrow::Type::DATE64:
        return each<arrow::Date32Array>(*cast(*values, arrow::date32()), [&](int32_t days) {
          return Cell::of_date({microseconds(days, kDayMicroseconds)});
        });
      case arrow::Type::TIMESTAMP:
        return times(*values);
      case arrow::Type::FIXED_SIZE_BINARY:
        return values->type()->byte_width() == kUuidBytes ? uuids(*values, /*is_declared=*/false)
                                                          : texts(*values);
      case arrow::Type::EXTENSION: {
        const auto& extended = dynamic_cast<const arrow::ExtensionArray&>(*values);
        return extended.extension_type()->extension_name() == "arrow.uuid"
                   ? uuids(*extended.storage(), /*is_declared=*/true)
                   : convert(extended.storage());
      }
      case arrow::Type::DICTIONARY:
        return convert(cast(
            *values, dynamic_cast<const arrow::DictionaryType&>(*values->type()).value_type()));
      default:
        if (arrow::is_integer(type)) {
          return each<arrow::Int64Array>(*cast(*values, arrow::int64()), Cell::of_integer);
        }
        return arrow::is_list(type) && !std::exchange(is_in_list_, true) ? lists(*values)
                                                                         : texts(*values);
    }
  }

 private:
  template <typename Array, typename Make>
  static std::vector<Cell> each(const arrow::Array& values, const Make& make) {
    const auto& typed = dynamic_cast<const Array&>(values);
    std::vector<Cell> cells(typed.length());
    const bool has_nulls = typed.null_count() > 0;
    for (int64_t i = 0; i < typed.length(); ++i) {
      if (!has_nulls || typed.IsValid(i)) {
        cells[i] = make(typed.GetView(i));
      }
    }
    return cells;
  }

  std::shared_ptr<arrow::Array> cast(const arrow::Array& values,
                                     const std::shared_ptr<arrow::DataType>& type,
                                     bool may_truncate = false) {
    auto options = arrow::compute::CastOptions::Safe();
    options.allow_time_truncate = may_truncate;
    auto result = arrow::compute::Cast(values, type, options);
    if (result.status().IsNotImplemented() || (!result.ok() && is_bytes(values))) {
      throw UserError(what_, ": holds ", values.type()->ToString(), ", which is neither text nor ",
                      "a number; leave the column out, as with init --ignore");
    }
    return storage_.arrays.emplace_back(check_read(std::move(result), what_));
  }

  static bool is_bytes(const arrow::Array& values) {
    const arrow::Type::type type = values.type_id();
    return arrow::is_base_binary_like(type) || arrow::is_fixed_size_binary(type);
  }

  Cell kept(std::string_view text) { return Cell(storage_.arena.keep(text)); }

  std::vector<Cell> texts(const arrow::Array& values) {
    const auto cell = [](std::string_view text) { return Cell(trim(text)); };
    return values.type_id() == arrow::Type::STRING
               ? each<arrow::StringArray>(*cast(values, arrow::utf8()), cell)
               : each<arrow::LargeStringArray>(*cast(values, arrow::large_utf8()), cell);
  }

  std::vector<Cell> reals(const arrow::Array& values) {
    std::vector<Cell> cells =
        values.type_id() == arrow::Type::FLOAT
            ? each<arrow::FloatArray>(values, [](float x) { return Cell::of_real(widen(x)); })
            : each<arrow::DoubleArray>(*cast(values, arrow::float64()),
                                       [](double x) { return Cell::of_real(x); });
    const std::vector<Cell> written = as_text_ ? texts(values) : std::vector<Cell>();
    for (size_t i = 0; i < written.size(); ++i) {
      // pandas stores integers as floats when some are missing.
      const double number = cells[i].empty() ? 0 : cells[i].real();
      if (number != std::floor(number) || std::abs(number) >= 0x1p63) {
        cells[i] = written[i];
      }
    }
    return cells;
  }

  std::vector<Cell> decimals(const arrow::Array& values) {
    const int32_t scale = dynamic_cast<const arrow::DecimalType&>(*values.type()).scale();
    const auto wide = cast(values, arrow::decimal128(arrow::Decimal128Type::kMaxPrecision, scale));
    return each<arrow::Decimal128Array>(*wide, [&](std::string_view bytes) {
      __int128_t digits = 0;
      bytes.copy(reinterpret_cast<char*>(&digits), sizeof(digits));
      int32_t places = scale;
      for (; places > 0 && digits % 10 == 0; --places) {
        digits /= 10;
      }
      constexpr int64_t kExact = int64_t{1} << 53;
      if (digits > -kExact && digits < kExact && places >= 0 && places < std::ssize(kPowersOfTen)) {
        return Cell::of_real(static_cast<double>(digits) / kPowersOfTen[places], scale);
      }
      // No other type keeps every digit.
      return kept(
          arrow::Decimal128(reinterpret_cast<const uint8_t*>(bytes.data())).ToString(scale));
    });
  }

  int64_t microseconds(int64_t count, int64_t in_each) const {
    constexpr int64_t kFarthest = kDayMicroseconds * 366 * 30'000;
    if (count > kFarthest / in_each || count < -kFarthest / in_each) {
      throw UserError(what_, ": holds a date that is more than 30,000 years away");
    }
    return count * in_each;
  }

  std::vector<Cell> times(const arrow::Array& values) {
    const auto& type = dynamic_cast<const arrow::TimestampType&>(*values.type());
    const arrow::TimeUnit::type unit = type.unit();
    std::vector<Cell> cells = each<arrow::TimestampArray>(values, [&](int64_t count) {
      constexpr std::array<int64_t, 3> kInEach = {kMicroseconds, 1000, 1};
      return Cell::of_time({unit == arrow::TimeUnit::NANO ? floor_divide(count, 1000)
                                                          : microseconds(count, kInEach[unit])});
    });
    if (type.timezone().empty() || type.timezone() == "UTC") {
      return cells;
    }
    // These two casts give what the zone's clock showed.
    const auto days = std::static_pointer_cast<arrow::Date32Array>(
        cast(values, arrow::date32(), /*may_truncate=*/true));
    const auto clocks = std::static_pointer_cast<arrow::Time32Array>(
        cast(values, arrow::time32(arrow::TimeUnit::SECOND), /*may_truncate=*/true));
    for (int64_t i = 0; i < values.length(); ++i) {
      if (values.IsValid(i)) {
        const int64_t in_utc = cells[i].moment().microseconds;
        const int64_t shown = int64_t{86400} * days->Value(i) + clocks->Value(i);
        cells[i] = Cell::of_time(
            {in_utc, static_cast<int32_t>(shown - floor_divide(in_utc, kMicroseconds))});
      }
    }
    return cells;
  }

  /// Many writers do not declare the type. Then sixteen bytes are a UUID unless they are text.
  std::vector<Cell> uuids(const arrow::Array& values, bool is_declared) {
    return each<arrow::FixedSizeBinaryArray>(values, [&](std::string_view bytes) {
      const bool is_text = std::ranges::all_of(bytes, [](char c) { return c >= ' ' && c <= '~'; });
      return is_text && !is_declared ? kept(trim(bytes)) : kept(uuid_text(bytes));
    });
  }

  std::vector<Cell> lists(const arrow::Array& values) {
    const auto lists = std::static_pointer_cast<arrow::LargeListArray>(
        cast(values, arrow::large_list(values.type()->field(0))));
    const std::span<const Cell> elements = storage_.arena.keep<Cell>(convert(lists->values()));
    std::vector<Cell> cells(lists->length());
    for (int64_t i = 0; i < lists->length(); ++i) {
      if (lists->IsValid(i) && lists->value_length(i) > 0) {
        cells[i] = Cell::of_list(elements.subspan(lists->value_offset(i), lists->value_length(i)));
      }
    }
    return cells;
  }

  bool as_text_;
  const std::string& what_;
  ArrayStorage& storage_;
  bool is_in_list_ = false;
};

}  // namespace

std::vector<Cell> cells_of(const std::shared_ptr<arrow::Array>& values, bool as_text,
                           const std::string& what, ArrayStorage& storage) {
  return Converter(as_text, what, storage).convert(values);
}

}  // namespace sparseloom::training
