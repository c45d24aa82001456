#include "training/data/log/timelines.h"

#include "training/io/storage/hash.h"

namespace sparseloom::training {
namespace {

/// Small, so that one user is quick to find, and a shuffle buffer mixes many parts of a log.
constexpr int64_t kChunkEntries = 4096;

}  // namespace

Timeline Timelines::Chunk::operator[](int32_t user) const {
  const int64_t index = user - first_user;
  const int64_t* offsets = &lists.offsets[3 * index];
  Timeline timeline{.items = std::span(lists.items).subspan(offsets[0], offsets[3] - offsets[0]),
                    .first_time = times[2 * index],
                    .last_time = times[2 * index + 1]};
  for (size_t split = 0; split < timeline.starts.size(); ++split) {
    timeline.starts[split] = offsets[split] - offsets[0];
  }
  return timeline;
}

void Timelines::add(std::span<const Click> clicks) {
  auto click = clicks.begin();
  for (const Split split : {Split::kTrain, Split::kValid, Split::kTest}) {
    for (; click != clicks.end() && click->split == split; ++click) {
      pending_.lists.items.push_back(click->item);
    }
    pending_.lists.close();
  }
  pending_.times.push_back(clicks.empty() ? NAN : clicks.front().time);
  pending_.times.push_back(clicks.empty() ? NAN : clicks.back().time);
  if (std::ssize(pending_.lists.items) + pending_.lists.size() >= kChunkEntries) {
    flush();
  }
}

void Timelines::flush() {
  if (pending_.lists.size() > 0) {
    places_.push_back(file_.value().append(pending_));
    first_users_.push_back(pending_.first_user);
    pending_ = {.first_user = pending_.end_user()};
  }
}

Timelines::Chunk Timelines::read(size_t chunk) const {
  Chunk result;
  file_.value().read(places_[chunk], result);
  return result;
}

Timeline Timelines::find(int32_t user, Chunk& chunk) const {
  if (user < chunk.first_user || user >= chunk.end_user()) {
    chunk = read(std::ranges::upper_bound(first_users_, user) - first_users_.begin() - 1);
  }
  return chunk[user];
}

uint64_t Timelines::digest(uint64_t seed) const {
  for (const RecordFile::Place& place : places_) {
    seed = mix_bits(seed + place.checksum);
  }
  return seed;
}

RecordFile::Place Timelines::save(RecordFile& file) const {
  std::vector<RecordFile::Place> places(chunks());
  for (size_t chunk = 0; chunk < places.size(); ++chunk) {
    places[chunk] = file.append(read(chunk));
  }
  return file.append(places, first_users_);
}

Timelines Timelines::load(const RecordFile& file, const RecordFile::Place& place) {
  Timelines timelines(file);
  file.read(place, timelines.places_, timelines.first_users_);
  return timelines;
}

}  // namespace sparseloom::training
