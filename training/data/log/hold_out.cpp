#include "training/data/log/hold_out.h"

#include <bit>
#include <ranges>

namespace sparseloom::training {
namespace {

constexpr int kDigitBits = 16;
constexpr uint64_t kSignBit = uint64_t{1} << 63;

/// Bits that sort as the times do.
uint64_t sortable(double time) {
  const auto bits = std::bit_cast<uint64_t>(time);
  return (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
}

/// The time from which on that share of the training rows lies. Each pass finds one digit of it.
double start_of_latest(const ClickFile& clicks, double share) {
  uint64_t found = 0;
  int64_t left = -1;
  for (int shift = 64 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    std::vector<int64_t> counts(1 << kDigitBits);
    int64_t total = 0;
    clicks.for_each([&](const Click& click) {
      const uint64_t digit = (sortable(click.time) ^ found) >> shift;
      if (click.split == Split::kTrain && !click.is_former && digit < counts.size()) {
        ++counts[digit];
        ++total;
      }
    });
    left = left < 0 ? std::max<int64_t>(1, std::llround(share * static_cast<double>(total))) : left;
    uint64_t digit = counts.size() - 1;
    for (; digit > 0 && counts[digit] < left; --digit) {
      left -= counts[digit];
    }
    found |= digit << shift;
  }
  return std::bit_cast<double>((found & kSignBit) != 0 ? found ^ kSignBit : ~found);
}

double parse_moment(const std::string& text, const DataSpec& spec, const QuantityReader& trained) {
  const Block block{.source = {"data.split_by_time"},
                    .lines = {1},
                    .columns = {{.name = spec.time_column, .cells = {Cell(text)}}}};
  const double time =
      QuantityReader(spec.spelling, trained.conventions(), trained.clock()).times(block, 0)[0];
  if (std::isnan(time)) {
    throw UserError("data.split_by_time: ", quote(text), " is no time");
  }
  return time;
}

}  // namespace

HoldOut::HoldOut(ClickReader& reader)
    : spec_(reader.spec),
      log_(spec_.log.value()),
      holds_out_last_(log_.holds_out_last && !reader.marks_valid_rows) {
  if (reader.marks_valid_rows && (spec_.split_by_time || spec_.splits[1].fraction > 0)) {
    throw UserError(
        spec_.split_by_time ? "data.split_by_time" : "data.valid",
        ": the column in data.split already marks valid rows; remove one of the two keys");
  }
  if (!log_.valid_from.empty()) {
    first_time_[1] = parse_moment(log_.valid_from, spec_, reader.quantities);
  } else if (spec_.split_by_time) {
    double share = 0;
    for (const size_t split : {2, 1}) {
      if (const double fraction = spec_.splits[split].fraction; fraction > 0) {
        first_time_[split] = start_of_latest(reader.clicks, share += fraction);
      }
    }
  }
}

/// In a set an item counts once, and in a sequence once at each time. The first one stays.
void HoldOut::drop_repeats(std::vector<Click>& clicks) {
  const auto key = [&](int32_t at) {
    return std::pair(clicks[at].item, log_.is_ordered ? clicks[at].time : 0);
  };
  std::vector<int32_t> order = positions_between(0, std::ssize(clicks));
  std::ranges::stable_sort(order, {},
                           [&](int32_t at) { return std::pair(key(at), !clicks[at].is_former); });
  for (size_t i = 1; i < order.size(); ++i) {
    if (key(order[i]) == key(order[i - 1]) && !clicks[order[i]].is_former) {
      clicks[order[i]].split = kNoSplit;
    }
  }
  dropped_ += static_cast<int64_t>(
      std::erase_if(clicks, [](const Click& click) { return click.split == kNoSplit; }));
}

void HoldOut::take_last(std::span<Click>& training, int64_t count, Split split) {
  if (count == 0 || training.size() < 2) {
    return;
  }
  // An earlier run may have trained on its rows.
  const int64_t least = std::max<int64_t>(std::ranges::count(training, true, &Click::is_former), 1);
  int64_t kept = std::max<int64_t>(std::ssize(training) - count, least);
  // A view, a cart and a purchase of one item go together.
  while (kept > least && training[kept - 1].item == training[kept].item) {
    --kept;
  }
  for (Click& click : training.subspan(kept)) {
    click.split = split;
  }
  training = training.first(kept);
}

void HoldOut::assign(std::string_view user, std::vector<Click>& clicks) {
  if (!clicks.empty() && clicks[0].is_former) {
    outdated_ += static_cast<int64_t>(std::erase_if(
        clicks, [last = clicks[0].time](const Click& click) { return click.time < last; }));
  }
  if (!log_.is_ordered) {
    std::ranges::stable_sort(clicks, {}, [key = hash_bytes(user, spec_.seed)](const Click& click) {
      return std::pair(!click.is_former, mix_bits(key + click.item));
    });
  }
  sort_by_time(clicks);
  drop_repeats(clicks);

  const auto is_training = [](const Click& click) { return click.split == Split::kTrain; };
  std::span training(clicks.begin(), std::ranges::find_if_not(clicks, is_training));
  const auto rows = static_cast<double>(training.size());
  if (spec_.split_by_time) {
    for (Click& click : training) {
      click.split = click.is_former                ? Split::kTrain
                    : click.time >= first_time_[2] ? Split::kTest
                    : click.time >= first_time_[1] ? Split::kValid
                                                   : Split::kTrain;
    }
  } else {
    for (const Split split : {Split::kTest, Split::kValid}) {
      const double fraction = spec_.splits[static_cast<size_t>(split)].fraction;
      const bool takes_one = fraction > 0 || (split == Split::kValid && holds_out_last_);
      take_last(training, std::max<int64_t>(std::llround(fraction * rows), takes_one ? 1 : 0),
                split);
    }
  }
  if (const auto early = std::ranges::is_sorted_until(clicks, {}, &Click::split);
      early != clicks.end()) {
    throw UserError("data: the user ", quote(user), " has a ",
                    kSplitNames[static_cast<size_t>(std::prev(early)->split)], " row before a ",
                    kSplitNames[static_cast<size_t>(early->split)], " row, so the model would see ",
                    "the future; hold out each user's latest rows",
                    spec_.time_column.empty() ? "" : ", or remove data.time");
  }
  for (Click& click : clicks) {
    click.split =
        spec_.trains_on_valid && click.split == Split::kValid ? Split::kTrain : click.split;
  }
}

}  // namespace sparseloom::training
