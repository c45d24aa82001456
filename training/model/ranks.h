#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace c10d {
class ProcessGroup;
}

namespace sparseloom::training {

/// The processes that train one model together. Cheap to copy.
///
/// From `start_sum` on, the functions are collective: every rank calls the same ones in the same
/// order. In one process they hand back what they are given.
class Ranks {
 public:
  static constexpr std::chrono::seconds kDefaultTimeout{300};

  /// One process.
  Ranks();
  /// The group needs a backend for the CPU, and one for the device that trains.
  explicit Ranks(const c10::intrusive_ptr<c10d::ProcessGroup>& group);

  int64_t rank() const { return rank_; }
  int64_t size() const { return size_; }
  bool is_leader() const { return rank_ == 0; }
  /// Among the ranks on this host.
  int64_t local_rank() const;
  int64_t local_size() const;
  /// Null in one process.
  const c10::intrusive_ptr<c10d::ProcessGroup>& group() const;

  /// How long a rank waits for another.
  std::chrono::milliseconds timeout() const;
  void set_timeout(double seconds) const;
  /// The number of the oldest sum that this rank still waits for, or 0. On a GPU, the host may be
  /// stuck behind it with no timeout of its own. Any thread may ask.
  int64_t awaited_sum() const;

  /// Sums a contiguous tensor in place. The result waits until the sum may be read.
  [[nodiscard]] std::function<void()> start_sum(const at::Tensor& tensor) const;
  at::Tensor sum(at::Tensor tensor) const;
  /// Replaces each number with its sum.
  void sum(std::initializer_list<double*> numbers) const;
  bool any(bool flag) const;
  void barrier() const { any(false); }

  /// Overwrites the tensor with the leader's.
  void broadcast(const at::Tensor& tensor) const;
  /// The leader's text, however long the leader takes to get here.
  std::string from_leader(std::string text) const;
  /// Those of all ranks, in order.
  std::vector<std::string> gather(const std::string& text) const;
  std::vector<float> concatenate(std::vector<float> values) const;

 private:
  struct Shared;

  std::vector<int64_t> gather_sizes(size_t size) const;
  template <typename Container>
  void broadcast_elements(Container& elements, int64_t root) const;

  std::shared_ptr<Shared> shared_;
  int64_t rank_ = 0;
  int64_t size_ = 1;
};

}  // namespace sparseloom::training
