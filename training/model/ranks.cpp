#include "training/model/ranks.h"

#include <ATen/ATen.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <numeric>
#include <span>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace sparseloom::training {
namespace {

/// For a wait that only the watchdog should end.
constexpr std::chrono::weeks kPatience{3};

/// torchrun sets these.
int64_t environment_number(const char* name, int64_t fallback) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::strtoll(text, nullptr, 10) : fallback;
}

}  // namespace

struct Ranks::Shared {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  std::atomic<std::chrono::milliseconds> timeout{kDefaultTimeout};
  std::mutex mutex;
  std::deque<c10::intrusive_ptr<c10d::Work>> sums;  // on a GPU
  int64_t finished_sums = 0;

  void broadcast(const at::Tensor& tensor, const c10d::BroadcastOptions& options) const {
    std::vector tensors{tensor};
    group->broadcast(tensors, options)->wait();
  }
};

Ranks::Ranks() : shared_(std::make_shared<Shared>()) {}

Ranks::Ranks(const c10::intrusive_ptr<c10d::ProcessGroup>& group)
    : shared_(std::make_shared<Shared>()), rank_(group->getRank()), size_(group->getSize()) {
  shared_->group = group;
}

int64_t Ranks::local_rank() const { return size_ > 1 ? environment_number("LOCAL_RANK", 0) : 0; }

int64_t Ranks::local_size() const {
  return size_ > 1 ? environment_number("LOCAL_WORLD_SIZE", 1) : 1;
}

const c10::intrusive_ptr<c10d::ProcessGroup>& Ranks::group() const { return shared_->group; }

std::chrono::milliseconds Ranks::timeout() const { return shared_->timeout; }

void Ranks::set_timeout(double seconds) const {
  shared_->timeout = std::chrono::milliseconds(std::llround(seconds * 1000));
  if (size_ > 1) {
    group()->setTimeout(timeout());
    // NCCL's own watchdog names no rank, so ours must come first.
    const std::vector<at::Device> devices = group()->getDeviceTypes();
    if (std::ranges::count(devices, at::kCUDA, &at::Device::type) > 0 &&
        group()->getBackend(at::kCUDA) != group()->getBackend(at::kCPU)) {
      group()->getBackend(at::kCUDA)->setTimeout(timeout() + std::chrono::minutes(1));
    }
    group()->getStore()->setTimeout(timeout());
  }
}

int64_t Ranks::awaited_sum() const {
  const std::scoped_lock lock(shared_->mutex);
  for (; !shared_->sums.empty() && shared_->sums.front()->isCompleted(); ++shared_->finished_sums) {
    shared_->sums.pop_front();
  }
  return shared_->sums.empty() ? 0 : shared_->finished_sums + 1;
}

std::function<void()> Ranks::start_sum(const at::Tensor& tensor) const {
  if (size_ == 1) {
    return [] {};
  }
  std::vector tensors{tensor};
  c10::intrusive_ptr<c10d::Work> work = group()->allreduce(tensors);
  if (!tensor.is_cpu()) {
    awaited_sum();  // lets go of those that are done
    const std::scoped_lock lock(shared_->mutex);
    shared_->sums.push_back(work);
  }
  return [work = std::move(work)] { work->wait(); };
}

at::Tensor Ranks::sum(at::Tensor tensor) const {
  start_sum(tensor)();
  return tensor;
}

void Ranks::sum(std::initializer_list<double*> numbers) const {
  if (size_ == 1) {
    return;
  }
  const at::Tensor sums = at::empty({std::ssize(numbers)}, at::kDouble);
  auto* element = sums.mutable_data_ptr<double>();
  std::ranges::transform(numbers, element, [](const double* number) { return *number; });
  sum(sums);
  for (double* number : numbers) {
    *number = *element++;
  }
}

bool Ranks::any(bool flag) const {
  double count = flag ? 1 : 0;
  sum({&count});
  return count > 0;
}

void Ranks::broadcast(const at::Tensor& tensor) const {
  if (size_ > 1) {
    shared_->broadcast(tensor, {});
  }
}

template <typename Container>
void Ranks::broadcast_elements(Container& elements, int64_t root) const {
  if (size_ > 1 && !elements.empty()) {
    const int64_t bytes = elements.size() * sizeof(elements[0]);
    shared_->broadcast(at::from_blob(elements.data(), {bytes}, at::kByte), {.rootRank = root});
  }
}

std::vector<int64_t> Ranks::gather_sizes(size_t size) const {
  const at::Tensor sizes = at::zeros({size_}, at::kLong);
  auto* first = sizes.mutable_data_ptr<int64_t>();
  first[rank_] = static_cast<int64_t>(size);
  sum(sizes);
  return {first, first + size_};
}

std::string Ranks::from_leader(std::string text) const {
  if (size_ > 1) {
    const at::Tensor length = at::full({1}, std::ssize(text), at::kLong);
    shared_->broadcast(length, {.timeout = kPatience});
    text.resize(length.item<int64_t>());
    broadcast_elements(text, 0);
  }
  return text;
}

std::vector<std::string> Ranks::gather(const std::string& text) const {
  std::vector<std::string> texts;
  for (const int64_t length : gather_sizes(text.size())) {
    const int64_t root = std::ssize(texts);
    broadcast_elements(texts.emplace_back(root == rank_ ? text : std::string(length, '\0')), root);
  }
  return texts;
}

std::vector<float> Ranks::concatenate(std::vector<float> values) const {
  if (size_ == 1) {
    return values;
  }
  const std::vector<int64_t> counts = gather_sizes(values.size());
  std::vector<float> all(std::reduce(counts.begin(), counts.end()));
  for (int64_t root = 0, first = 0; root < size_; first += counts[root++]) {
    std::span part = std::span(all).subspan(first, counts[root]);
    if (root == rank_) {
      std::ranges::copy(values, part.begin());
    }
    broadcast_elements(part, root);
  }
  return all;
}

}  // namespace sparseloom::training
