#include "csrc/embedding/sharding/channel.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace sparseloom {
namespace {

/// Torch has renamed this collective.
template <typename Group, typename... Args>
c10::intrusive_ptr<c10d::Work> all_to_all(Group& group, Args&... args) {
  if constexpr (requires { group.all_to_all_single(args...); }) {
    return group.all_to_all_single(args...);
  } else {
    return group.alltoall_base(args...);
  }
}

}  // namespace

Channel::Channel(const c10::intrusive_ptr<c10d::ProcessGroup>& group)
    : group_(group), rank_(group->getRank()), ranks_(group->getSize()) {}

Channel::Channel(const Channel& other) = default;

Channel::~Channel() = default;

at::Device Channel::device_for(at::Device wanted) const {
  const std::vector<at::Device> devices = group_->getDeviceTypes();
  if (devices.empty() || std::ranges::count(devices, wanted.type(), &at::Device::type) > 0) {
    return wanted;
  }
  return group_->getBoundDeviceId().value_or(devices.front());
}

std::function<void()> Channel::send(Parcel& outgoing, Parcel& incoming, int64_t& bytes_sent) const {
  bytes_sent += outgoing.bytes_.numel() - outgoing.bytes_by_rank_[rank_];
  return [work = all_to_all(*group_, incoming.bytes_, outgoing.bytes_, incoming.bytes_by_rank_,
                            outgoing.bytes_by_rank_)] { work->wait(); };
}

Numbers Channel::exchange(const Numbers& to_each, int64_t& bytes_sent) const {
  const int64_t width = std::ssize(to_each.front());
  at::Tensor outgoing = at::empty({ranks_, width}, at::kLong);
  for (int64_t rank = 0; rank < ranks_; ++rank) {
    std::ranges::copy(to_each[rank], outgoing.mutable_data_ptr<int64_t>() + rank * width);
  }
  outgoing = outgoing.to(device_for(at::kCPU));
  at::Tensor incoming = at::empty_like(outgoing);
  std::vector<int64_t> equal_splits;
  all_to_all(*group_, incoming, outgoing, equal_splits, equal_splits)->wait();
  bytes_sent += (ranks_ - 1) * width * outgoing.element_size();

  incoming = incoming.cpu();
  Numbers from_each;
  for (int64_t rank = 0; rank < ranks_; ++rank) {
    const int64_t* first = incoming.const_data_ptr<int64_t>() + rank * width;
    from_each.emplace_back(first, first + width);
  }
  return from_each;
}

at::Tensor Channel::broadcast(const at::Tensor& tensor, int64_t root, int64_t& bytes_sent) const {
  std::vector tensors{tensor.to(tensor.options().device(device_for(at::kCPU)),
                                /*non_blocking=*/false, /*copy=*/true,
                                at::MemoryFormat::Contiguous)};
  group_->broadcast(tensors, {.rootRank = root})->wait();
  bytes_sent += root == rank_ ? (ranks_ - 1) * tensor.numel() * tensor.element_size() : 0;
  return tensors.front().cpu();
}

}  // namespace sparseloom
