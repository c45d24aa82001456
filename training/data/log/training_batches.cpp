#include "training/data/log/training_batches.h"

#include "training/data/log/batch_builder.h"
#include "training/data/log/spec.h"

namespace sparseloom::training {
namespace {

constexpr size_t kShuffledItems = 1 << 21;
/// A set is dealt into at least this many queries, so that most of it is each one's history.
constexpr int32_t kFewestGroups = 4;
/// The targets of a query share the cost of its negatives.
constexpr int32_t kMostTargets = 8;
/// One query of a set in so many has nothing but the user's attributes, as a new user's has.
constexpr uint64_t kQueriesPerNewUser = 16;

}  // namespace

Contrast::Contrast(const Node& loss) {
  const Node options = loss.is_object() ? loss : Node();
  negatives = options["negatives"].integer_or(1024, 1, 1 << 20);
  includes_seen = options["include_seen"].boolean_or(false);
}

LogTraining::LogTraining(std::shared_ptr<const Encoding> encoding, Contrast contrast, IdHider hider)
    : encoding_(std::move(encoding)),
      spec_(encoding_->spec.log.value()),
      contrast_(contrast),
      hider_(std::move(hider)),
      has_user_attributes_(std::ranges::any_of(encoding_->spec.features, [&](auto& feature) {
        return feature.info.side == Side::kUser && !is_own_id(feature, spec_);
      })) {
  const Log& log = *encoding_->log;
  for (const int64_t rows : log.users.counts) {
    for (const Cut cut : cuts_of(static_cast<int32_t>(rows))) {
      ++runs_;
      targets_ += targets_in(cut);
    }
  }
  double total = 0;
  for (int32_t item = 0; item < log.items.nobody(); ++item) {
    if (log.items.counts[item] > 0) {
      trained_items_.push_back(item);
      // Popular items make up much of a softmax, and rare ones must still be drawn.
      cumulative_weights_.push_back(total += std::sqrt(log.items.counts[item]));
    }
  }
}

/// A sequence is cut from its end, and a run starts with the last item of the one before. The first
/// item is a run of its own, if the user's attributes could foretell it.
std::vector<LogTraining::Cut> LogTraining::cuts_of(int32_t rows) const {
  std::vector<Cut> cuts;
  if (spec_.is_ordered) {
    for (int32_t end = rows; end > 1; end = cuts.back().first + 1) {
      cuts.push_back({std::max(end - 1 - static_cast<int32_t>(spec_.length), 0), end});
    }
    if (rows > 0 && has_user_attributes_) {
      cuts.push_back({0, 1});
    }
    return cuts;
  }
  const int64_t groups = std::max(std::min(rows, kFewestGroups), (rows - 1) / kMostTargets + 1);
  for (int64_t group = 0; group < groups && rows > 0; ++group) {
    cuts.push_back({static_cast<int32_t>(group * rows / groups),
                    static_cast<int32_t>((group + 1) * rows / groups)});
  }
  return cuts;
}

int64_t LogTraining::targets_in(Cut cut) const {
  return std::max(cut.end - cut.first - (spec_.is_ordered ? 1 : 0), 1);
}

int64_t LogTraining::runs_in_a_batch(int64_t batch_size) const {
  return std::max<int64_t>(std::llround(1.0 * batch_size * runs_ / targets_), 1);
}

int64_t LogTraining::batches(int64_t batch_size) const {
  return (runs_ - 1) / runs_in_a_batch(batch_size) + 1;
}

class LogTraining::Epoch {
 public:
  Epoch(const LogTraining& training, const StreamOptions& options)
      : training_(training),
        log_(*training.encoding_->log),
        options_(options),
        random_(options.seed, options.epoch),
        chunks_(positions_between(0, static_cast<int64_t>(log_.timelines.chunks()))),
        builder_(training.encoding_, options.pin_memory, training.contrast_.includes_seen),
        runs_in_a_batch_(training.runs_in_a_batch(options.batch_size)) {
    if (options.shuffle) {
      random_.shuffle(chunks_);
    }
  }

  std::optional<Batch> operator()() {
    for (; number_ < options_.first_batch; ++number_) {
      for (int64_t i = 0; i < runs_in_a_batch_ && has_run(); ++i) {
        ++next_run_;
      }
    }
    if (!has_run()) {
      return std::nullopt;
    }
    Random random(options_.batch_seed(number_++));
    draw_negatives(random);
    int64_t own = 0, all = 0;
    for (int64_t i = 0; i < runs_in_a_batch_ && has_run(); ++i) {
      const Run& run = runs_[next_run_++];
      const bool as_new = random.below(kQueriesPerNewUser) == 0 && training_.has_user_attributes_;
      all += training_.targets_in(run.cut);
      if (i % options_.world_size == options_.rank) {
        own += training_.targets_in(run.cut);
        add(run, as_new);
      }
    }
    Batch batch = builder_.finish(options_.hides_ids ? &training_.hider_ : nullptr, random.next());
    batch.size = own;
    batch.whole_size = all;
    return batch;
  }

 private:
  struct Run {
    int32_t user;
    int32_t list;  // of the window
    Cut cut;
  };

  /// Refills the window if it must.
  bool has_run() {
    while (next_run_ == runs_.size() && next_chunk_ < chunks_.size()) {
      window_ = {};
      runs_.clear();
      next_run_ = 0;
      while (next_chunk_ < chunks_.size() && window_.items.size() < kShuffledItems) {
        add_to_window(log_.timelines.read(chunks_[next_chunk_++]));
      }
      if (options_.shuffle) {
        random_.shuffle(runs_);
      }
    }
    return next_run_ < runs_.size();
  }

  void add_to_window(const Timelines::Chunk& chunk) {
    for (int32_t user = chunk.first_user; user < chunk.end_user(); ++user) {
      const auto own = chunk[user].of(Split::kTrain);
      items_.assign(own.begin(), own.end());
      if (items_.empty()) {
        continue;
      }
      if (!training_.spec_.is_ordered) {
        random_.shuffle(items_);
      }
      for (const Cut cut : training_.cuts_of(static_cast<int32_t>(items_.size()))) {
        runs_.push_back({user, static_cast<int32_t>(window_.size()), cut});
      }
      window_.extend(items_);
      window_.close();
    }
  }

  /// Each stands for so many items that the sum over them estimates the sum over all.
  void draw_negatives(Random& random) {
    const std::vector<int32_t>& items = training_.trained_items_;
    const std::vector<double>& ends = training_.cumulative_weights_;
    const int64_t draws = training_.contrast_.negatives;
    if (std::ssize(items) <= draws) {
      for (const int32_t item : items) {
        builder_.add_negative(item, 0);
      }
      return;
    }
    // One draw from each of equal stretches varies less than independent draws do.
    const double stretch = ends.back() / static_cast<double>(draws);
    std::vector<int64_t> drawn(draws);
    for (int64_t draw = 0; draw < draws; ++draw) {
      const double at =
          (static_cast<double>(draw) + static_cast<double>(random.next() >> 11) * 0x1p-53) *
          stretch;
      drawn[draw] = std::upper_bound(ends.begin(), ends.end() - 1, at) - ends.begin();
    }
    for (auto first = drawn.begin(); first != drawn.end();) {
      const auto end = std::upper_bound(first, drawn.end(), *first);
      const int32_t item = items[*first];
      const double expected = std::sqrt(log_.items.counts[item]) / stretch;
      builder_.add_negative(item, std::log(static_cast<double>(end - first) / expected));
      first = end;
    }
  }

  void add(const Run& run, bool as_new) {
    const auto all = window_[run.list];
    const auto own = all.subspan(run.cut.first, run.cut.end - run.cut.first);
    if (training_.spec_.is_ordered && own.size() > 1) {
      builder_.add_sequence(run.user, own);
    } else if (training_.spec_.is_ordered || as_new) {
      builder_.add_query(run.user, {}, own, /*as_new=*/true);
    } else {
      // The set is shuffled, so the items that follow are a sample of the others.
      items_.resize(std::min<size_t>(all.size() - own.size(), training_.spec_.length));
      for (size_t i = 0; i < items_.size(); ++i) {
        items_[i] = all[(run.cut.end + i) % all.size()];
      }
      builder_.add_query(run.user, items_, own);
    }
  }

  const LogTraining& training_;
  const Log& log_;
  StreamOptions options_;
  Random random_;
  std::vector<int32_t> chunks_;
  LogBatchBuilder builder_;
  int64_t runs_in_a_batch_;
  int64_t number_ = 0;
  size_t next_chunk_ = 0;
  ItemLists window_;
  std::vector<Run> runs_;
  size_t next_run_ = 0;
  std::vector<int32_t> items_;
};

std::function<std::optional<Batch>()> LogTraining::epoch(const StreamOptions& options) const {
  return Epoch(*this, options);
}

}  // namespace sparseloom::training
