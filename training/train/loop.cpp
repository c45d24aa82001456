#include "training/train/loop.h"

#include <sparseloom/runtime.h>

#include "training/model/optimizer.h"
#include "training/model/pretrained.h"
#include "training/train/interrupts.h"

namespace sparseloom::training {
namespace {

/// An epoch ends with a checkpoint only if that keeps saving under a twentieth of the time.
constexpr double kWorkPerCheckpoint = 20;
/// Of many short epochs, about this many are printed.
constexpr int64_t kPrintedEpochs = 100;

Model seeded_model(const Node& config, const Schema& schema, const ModelOptions& options,
                   uint64_t seed) {
  seed_generator(at::kCPU, seed, Draw::kInitialValues);
  return {config, schema, options};
}

}  // namespace

std::string monitored_metric(const Node& config, const Objective& objective) {
  const Node::Names names = objective.metric_names();
  return config["train"]["monitor"].choice_or(names[0], names);
}

Loop::Loop(const Node& config, const Encoder& encoder, const Splits& splits, RunFolder folder,
           at::Device device, Ranks ranks, bool resumes, const std::optional<FormerRun>& former)
    : settings_(config),
      splits_(splits),
      folder_(std::move(folder)),
      device_(device),
      ranks_(std::move(ranks)),
      model_(seeded_model(config, encoder.schema(),
                          {Purpose::kTraining, device, folder_.path, ranks_, settings_.batch_size},
                          settings_.seed)),
      objective_(make_objective(config, encoder, model_)),
      monitored_(monitored_metric(config, *objective_)),
      learning_rate_(optim::learning_rate_of(read_optimizer(config["optimizer"]))),
      batches_per_epoch_(splits.batches_per_epoch(settings_.batch_size)),
      progress_(splits.rows_per_epoch(), settings_.last_epoch) {
  if (resumes) {
    position_ = load_checkpoint(folder_, model_);
  }
  if (position_.step == 0) {
    load_pretrained(config, encoder, model_);
    if (former) {
      seed_generator(at::kCPU, settings_.seed, Draw::kInitialValues);
      former->load_into(model_, config, encoder);
    }
  }
  unseen_rows_.emplace(model_, *objective_, encoder.schema(), splits);
  if (const Embedding& tables = model_.inputs().embedding(); tables && ranks_.size() > 1) {
    progress_.print(tables->plan());
  }
  if (config["train"]["patience"] && !config["train"]["refit"] && splits.rows(Split::kValid) == 0) {
    note("train.patience has no effect without validation rows; set data.valid");
  }
}

bool Loop::is_done() const {
  return position_.epoch >= settings_.last_epoch || position_.step >= settings_.max_steps ||
         position_.epoch - position_.best_epoch >= settings_.patience;
}

std::vector<Node> Loop::run() {
  const InterruptGuard guard;
  if (position_.step > 0) {
    progress_.print(concat("resuming after step ", position_.step));
  }
  if (ranks_.is_leader()) {
    history_.emplace(folder_, position_.epoch);
  }
  if (position_.step == 0) {
    objective_->refresh(model_, splits_);
  }
  since_checkpoint_.restart();

  // A run that is resumed at its limit of steps has yet to validate and record its last epoch.
  bool must_close = position_.batch > 0 && position_.step >= settings_.max_steps;
  while (std::exchange(must_close, false) || !is_done()) {
    const Stopwatch stopwatch;
    const int64_t rows_before = position_.rows;
    train_epoch();
    const bool is_whole = position_.batch >= batches_per_epoch_;
    close_epoch(stopwatch.seconds(), position_.rows - rows_before);
    if (is_whole) {
      ++position_.epoch;
      position_.batch = position_.rows = 0;
      position_.loss_sum = 0;
    }
    checkpoint_if_due(is_done() ? 0
                                : std::min(settings_.checkpoint_seconds,
                                           kWorkPerCheckpoint * last_checkpoint_seconds_));
  }
  if (position_.epoch - position_.best_epoch >= settings_.patience) {
    progress_.print(concat("stopping early: ", monitored_, " has not improved since epoch ",
                           position_.best_epoch));
  }
  return history_ ? history_->records() : std::vector<Node>();
}

void Loop::train_epoch() try {
  loss_sum_ = at::scalar_tensor(position_.loss_sum, at::device(device_).dtype(at::kDouble));
  const ExampleStream stream = splits_.stream(Split::kTrain, {.batch_size = settings_.batch_size,
                                                              .shuffle = settings_.shuffle,
                                                              .seed = settings_.seed,
                                                              .epoch = position_.epoch,
                                                              .first_batch = position_.batch,
                                                              .hides_ids = true});
  std::optional<Prepared> current = prepare_next(stream, position_.step);
  while (current) {
    // Ranks meet to enqueue a batch, which costs least where they meet anyway, at the lookup.
    // One process takes it later: that wakes the stream's thread, and the loss leaves a core free.
    std::optional<Prepared> next;
    if (ranks_.size() > 1) {
      next = prepare_next(stream, position_.step + 1);
    }
    seed(Draw::kLayers, position_.step);
    const Output output = model_.forward(*current, /*training=*/true);
    if (ranks_.size() == 1) {
      next = prepare_next(stream, position_.step + 1);
    }
    finish_step(*current, output);
    current = std::move(next);
    if (current) {
      after_step();
    }
  }
  mean_loss();
} catch (const NotFiniteGradient&) {
  fail_as_diverged("a gradient");
}

std::optional<Prepared> Loop::prepare_next(const ExampleStream& stream, int64_t step) {
  std::optional<Examples> examples = step < settings_.max_steps ? stream() : std::nullopt;
  if (!examples) {
    return std::nullopt;
  }
  seed(Draw::kInputs, step);
  return model_.inputs().prepare(std::move(*examples), /*training=*/true,
                                 settings_.pipeline.value_or(ranks_.size() > 1));
}

void Loop::seed(Draw draw, int64_t step) const {
  seed_generator(device_, settings_.seed, draw, step * ranks_.size() + ranks_.rank());
}

void Loop::finish_step(const Prepared& prepared, const Output& output) {
  const at::Tensor loss = objective_->loss(output, prepared.examples);
  if (!loss.requires_grad()) {
    throw UserError("model: the output depends on no table or parameter that can be trained");
  }
  const at::Tensor whole_loss = loss.detach() / ranks_.size();
  const std::function<void()> wait_for_loss = ranks_.start_sum(whole_loss);
  model_.backward(output.penalty.defined() ? loss + output.penalty : loss);
  wait_for_loss();

  const int64_t rows = prepared.examples.scored_count();
  loss_sum_.add_(whole_loss, rows);
  if (device_.is_cpu()) {
    mean_loss();
  }
  model_.step(settings_.schedule.factor(position_.step, settings_.epochs * batches_per_epoch_),
              settings_.clip_norm);
  ++position_.step;
  ++position_.batch;
  position_.rows += rows;
  progress_.count(rows);
}

void Loop::after_step() {
  if (progress_.is_due()) {
    progress_.show(position_.epoch, position_.rows, mean_loss());
  }
  checkpoint_if_due(settings_.checkpoint_seconds);
}

void Loop::close_epoch(double seconds, int64_t rows) {
  model_.share_buffers();
  objective_->refresh(model_, splits_);
  const double factor =
      settings_.schedule.factor(position_.step - 1, settings_.epochs * batches_per_epoch_);
  EpochRecord record{.epoch = position_.epoch + 1,
                     .step = position_.step,
                     .seconds = seconds,
                     .rows_per_second = rows / seconds,
                     .learning_rate = learning_rate_ * factor,
                     .loss = mean_loss()};
  unseen_rows_->while_settled([&] {
    std::optional<double> score;
    if (splits_.rows(Split::kValid) > 0) {
      record.valid = objective_->evaluate(model_, splits_.stream(Split::kValid));
      score = record.valid->metric(monitored_);
    }
    // With nothing to judge by, the latest epoch is the best.
    const double cost = !score ? INFINITY : lower_is_better(monitored_) ? *score : -*score;
    if (!score || cost < position_.best_cost) {
      save_weights(folder_, model_, record.epoch, position_.step);
      position_.best_epoch = record.epoch;
      position_.best_cost = cost;
    }
  });
  if (history_) {
    history_->add(record);
  }

  if (seconds >= 0.1 || record.epoch % ((settings_.epochs - 1) / kPrintedEpochs + 1) == 0) {
    progress_.print(concat(
        "epoch ", record.epoch, "/", settings_.last_epoch, "  loss ", format_fixed(record.loss, 4),
        record.valid ? "  valid " + record.valid->summary(/*with_baselines=*/false) : "", "  ",
        format_count(std::llround(record.rows_per_second)), " rows/s"));
  }
}

double Loop::mean_loss() {
  position_.loss_sum = loss_sum_.item<double>();
  sparseloom::check();
  if (!std::isfinite(position_.loss_sum)) {
    fail_as_diverged("the loss");
  }
  return position_.loss_sum / std::max<int64_t>(position_.rows, 1);
}

void Loop::checkpoint_if_due(double seconds) {
  if (!ranks_.any(position_.step % settings_.checkpoint_steps == 0 ||
                  InterruptGuard::was_interrupted() || since_checkpoint_.seconds() >= seconds)) {
    return;
  }
  // Read first: a signal that comes during the save is answered by the next one.
  const bool must_stop = ranks_.any(InterruptGuard::was_interrupted());
  if (position_.batch > 0) {
    mean_loss();
  }
  const Stopwatch stopwatch;
  save_checkpoint(folder_, model_, position_);
  last_checkpoint_seconds_ = stopwatch.seconds();
  since_checkpoint_.restart();
  if (must_stop) {
    throw Interrupted(concat("interrupted; the checkpoint after step ", position_.step,
                             " is saved, and --resume goes on from it"));
  }
}

void Loop::fail_as_diverged(const std::string& symptom) const {
  throw std::runtime_error(concat(symptom, " is NaN or infinite ", device_.is_cpu() ? "at" : "by",
                                  " step ", position_.step + 1,
                                  "; what was saved before is whole. Lower the learning rate or "
                                  "set train.clip_norm"));
}

}  // namespace sparseloom::training
