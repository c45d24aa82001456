#include "training/data/log/click_file.h"

#include <numeric>
#include <utility>

namespace sparseloom::training {
namespace {

constexpr int64_t kClicksInMemory = 1 << 20;
constexpr size_t kClicksInARecord = 2048;

/// The clicks of consecutive users, which are few enough to sort in memory.
struct Part {
  int32_t first_user = 0;
  int32_t end_user = 0;
  std::vector<RecordFile::Place> places;
  std::vector<Click> pending;
};

}  // namespace

void ClickFile::for_each(const std::function<void(const Click&)>& visit) const {
  std::vector<Click> clicks;
  for (const RecordFile::Place& place : places_) {
    file_.read(place, clicks);
    std::ranges::for_each(clicks, visit);
  }
}

void ClickFile::for_each_user(
    std::span<const int32_t> numbers,
    const std::function<void(int32_t, std::vector<Click>&)>& visit) const {
  std::vector<int64_t> starts(numbers.size() + 1);
  for_each([&](const Click& click) { ++starts[numbers[click.user] + 1]; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());

  std::vector<Part> parts;
  for (int32_t user = 0; user < std::ssize(numbers); ++user) {
    if (parts.empty() || starts[user] - starts[parts.back().first_user] >= kClicksInMemory) {
      parts.push_back({user});
    }
    parts.back().end_user = user + 1;
  }
  RecordFile dealt = RecordFile::create(folder_);
  for_each([&](Click click) {
    click.user = numbers[click.user];
    Part& part = *std::ranges::upper_bound(parts, click.user, {}, &Part::end_user);
    part.pending.push_back(click);
    if (part.pending.size() == kClicksInARecord) {
      part.places.push_back(dealt.append(part.pending));
      part.pending.clear();
    }
  });

  std::vector<Click> sorted, clicks;
  for (const Part& part : parts) {
    const int64_t first = starts[part.first_user];
    sorted.resize(starts[part.end_user] - first);
    // Each user's start moves on to its end.
    const auto put = [&](const Click& click) { sorted[starts[click.user]++ - first] = click; };
    for (const RecordFile::Place& place : part.places) {
      dealt.read(place, clicks);
      std::ranges::for_each(clicks, put);
    }
    std::ranges::for_each(part.pending, put);
    auto start = sorted.begin();
    for (int32_t user = part.first_user; user < part.end_user; ++user) {
      const auto end = sorted.begin() + (starts[user] - first);
      clicks.assign(std::exchange(start, end), end);
      visit(user, clicks);
    }
  }
}

}  // namespace sparseloom::training
