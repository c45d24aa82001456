#include "training/train/watchdog.h"

#include <unistd.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "training/config/error.h"
#include "training/train/interrupts.h"

namespace sparseloom::training {
namespace {

using namespace std::chrono_literals;

constexpr auto kHeartbeat = 200ms;
constexpr auto kRollCall = 2s;
/// Past this, the store itself is out of reach.
constexpr auto kVerdictLimit = 8s;

const std::string kAlarmKey = "sparseloom/alarm";
const std::string kVerdictKey = "sparseloom/verdict";
std::string heartbeat_key(int64_t rank) { return concat("sparseloom/heartbeat/", rank); }
std::string state_key(int64_t rank) { return concat("sparseloom/state/", rank); }

// A rank's state is one of these, or its own failure.
const std::string kBusy = "busy";
const std::string kWaiting = "waiting";

std::string encode(const Watchdog::Failure& failure) {
  return concat(failure.status, failure.message);
}
Watchdog::Failure decode(const std::string& text) { return {text[0] - '0', text.substr(1)}; }
bool is_failure(const std::string& state) {
  return !state.empty() && state != kBusy && state != kWaiting;
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

bool Watchdog::is_lost_contact(const std::exception& error) {
  // Torch installs no header for Gloo's exceptions.
  return dynamic_cast<const c10::DistError*>(&error) != nullptr ||
         c10::demangle(typeid(error).name()).starts_with("gloo::");
}

Watchdog::Watchdog(Ranks ranks)
    : ranks_(std::move(ranks)),
      store_(*ranks_.group()->getStore()),
      hosts_(ranks_.gather(host_name())),
      thread_([this](const std::stop_token& stop) { watch(stop); }),
      store_thread_([this](const std::stop_token& stop) { watch_store(stop); }) {}

void Watchdog::fail(Failure failure) {
  ignore_termination();
  {
    const std::scoped_lock lock(mutex_);
    failure_ = std::move(failure);
  }
  failed_.notify_all();
  std::this_thread::sleep_for(kVerdictLimit);
  exit_without_store();
}

void Watchdog::finish() {
  thread_.request_stop();
  thread_.join();
  store_thread_.request_stop();
  ranks_.barrier();  // The store may live in the leader's process.
}

void Watchdog::watch(const std::stop_token& stop) {
  try {
    if (!wait_for_alarm(stop)) {
      return;
    }
    ignore_termination();
    const std::vector<std::string> states = roll_call();
    if (is_failure(states[0]) && std::ranges::count(states, states[0]) == ranks_.size()) {
      const Failure shared = decode(states[0]);
      std::this_thread::sleep_for(ranks_.is_leader() ? kHeartbeat : 0ms);
      exit_with({shared.status, ranks_.is_leader() ? shared.message : ""});
    }
    const Failure agreed = decode(store_.compareSet(kVerdictKey, "", encode(verdict(states))));
    // The store may live in this process, and the others have yet to read the verdict.
    std::this_thread::sleep_for(ranks_.is_leader() ? 2 * kHeartbeat : 0ms);
    exit_with({agreed.status, concat("rank ", ranks_.rank(), " stops, because ", agreed.message)});
  } catch (const std::exception&) {
    exit_without_store();
  }
}

void Watchdog::watch_store(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  for (auto silence = 0ms; silence < ranks_.timeout() + kVerdictLimit; silence += kHeartbeat) {
    if (failed_.wait_for(lock, stop, kHeartbeat, [&] { return stop.stop_requested(); })) {
      return;
    }
    silence = store_answered_.exchange(false) ? 0ms : silence;
  }
  lock.unlock();
  exit_without_store();
}

bool Watchdog::wait_for_alarm(const std::stop_token& stop) {
  const std::string watched = heartbeat_key((ranks_.rank() + 1) % ranks_.size());
  int64_t beats = 0;
  int64_t sum = 0;
  auto in_sum = 0ms;
  // Counted in this rank's own beats, so that suspending the whole job raises no alarm.
  for (auto silence = 0ms; silence < ranks_.timeout(); silence += kHeartbeat) {
    store_.add(heartbeat_key(ranks_.rank()), 1);
    if (const int64_t now = store_.add(watched, 0); std::exchange(beats, now) != now) {
      silence = 0ms;
    }
    store_answered_ = true;
    const int64_t awaited = ranks_.awaited_sum();
    in_sum = std::exchange(sum, awaited) == awaited && awaited != 0 ? in_sum + kHeartbeat : 0ms;
    if (in_sum >= ranks_.timeout() || store_.check({kAlarmKey})) {
      break;
    }
    std::unique_lock lock(mutex_);
    if (failed_.wait_for(lock, stop, kHeartbeat, [&] { return failure_.has_value(); })) {
      break;
    }
    if (stop.stop_requested()) {
      return false;
    }
  }
  store_.add(kAlarmKey, 1);
  return true;
}

std::string Watchdog::own_state() {
  const std::scoped_lock lock(mutex_);
  if (!failure_) {
    return ranks_.awaited_sum() != 0 ? kWaiting : kBusy;
  }
  return failure_->is_lost_contact ? kWaiting : encode(*failure_);
}

std::vector<std::string> Watchdog::roll_call() {
  std::vector<std::string> states(ranks_.size());
  const auto is_open = [](const std::string& state) { return state.empty() || state == kBusy; };
  const auto deadline = std::chrono::steady_clock::now() + kRollCall;
  while (true) {
    store_.set(state_key(ranks_.rank()), own_state());
    for (int64_t rank = 0; rank < ranks_.size(); ++rank) {
      if (is_open(states[rank]) && store_.check({state_key(rank)})) {
        states[rank] = store_.get_to_str(state_key(rank));
      }
    }
    if (std::ranges::none_of(states, is_open) || std::chrono::steady_clock::now() > deadline ||
        store_.check({kVerdictKey})) {
      return states;
    }
    std::this_thread::sleep_for(kHeartbeat / 4);
  }
}

Watchdog::Failure Watchdog::verdict(const std::vector<std::string>& states) const {
  if (const auto failed = std::ranges::find_if(states, is_failure); failed != states.end()) {
    const Failure cause = decode(*failed);
    return {cause.status, concat(name_of(failed - states.begin()), " failed: ", cause.message)};
  }
  const auto names_in = [&](const std::string& state) {
    std::string names;
    for (size_t rank = 0; rank < states.size(); ++rank) {
      names += states[rank] != state ? "" : concat(names.empty() ? "" : " and ", name_of(rank));
    }
    return names;
  };
  const std::string limit =
      concat(std::chrono::duration<double>(ranks_.timeout()).count(), " s (train.timeout_seconds)");
  if (const std::string silent = names_in(""); !silent.empty()) {
    return {1, concat(silent, " died, or did not answer for ", limit)};
  }
  if (const std::string busy = names_in(kBusy); !busy.empty()) {
    return {1, concat(busy, " stalled for more than ", limit)};
  }
  return {1, concat("the ranks are alive, but did not hear from each other within ", limit)};
}

std::string Watchdog::name_of(size_t rank) const {
  return concat("rank ", rank, " on ", hosts_[rank]);
}

void Watchdog::exit_without_store() {
  const std::string state = own_state();
  const std::string lost = concat("rank ", ranks_.rank(), " stops, because it has lost the job's ",
                                  "store, which is kept by ", name_of(0), " or by torchrun");
  exit_with(is_failure(state) ? decode(state) : Failure{1, lost});
}

void Watchdog::exit_with(const Failure& failure) {
  exit_mutex_.lock();
  if (!failure.message.empty()) {
    std::fputs(concat("sparseloom: ", failure.message, "\n").c_str(), stderr);
  }
  // Destructors would wait for the other ranks. A run's files are safe against any sudden end.
  std::_Exit(failure.status);
}

}  // namespace sparseloom::training
