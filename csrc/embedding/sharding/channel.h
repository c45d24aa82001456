// All that the tables ask of c10d: an all-to-all of bytes, and the odd broadcast.
#pragma once

#include <functional>
#include <vector>

#include "csrc/embedding/sharding/parcel.h"

namespace c10d {
class ProcessGroup;
}

namespace sparseloom {

/// A list of numbers for, or from, each rank.
using Numbers = std::vector<std::vector<int64_t>>;

class Channel {
 public:
  explicit Channel(const c10::intrusive_ptr<c10d::ProcessGroup>& group);
  Channel(const Channel& other);
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  int64_t rank() const { return rank_; }
  int64_t ranks() const { return ranks_; }
  /// `wanted` if the group has a backend for it, and else a device that it does have one for.
  at::Device device_for(at::Device wanted) const;

  /// Starts an all-to-all, and adds what goes to other ranks to `bytes_sent`. The result waits
  /// until `incoming` may be read.
  [[nodiscard]] std::function<void()> send(Parcel& outgoing, Parcel& incoming,
                                           int64_t& bytes_sent) const;
  /// All lists of all ranks have one length.
  Numbers exchange(const Numbers& to_each, int64_t& bytes_sent) const;
  /// The root's tensor, on the CPU. The others give one of the same shape and dtype.
  at::Tensor broadcast(const at::Tensor& tensor, int64_t root, int64_t& bytes_sent) const;

 private:
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  int64_t rank_;
  int64_t ranks_;
};

}  // namespace sparseloom
