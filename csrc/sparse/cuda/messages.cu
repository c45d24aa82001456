// What is reduced over a row is shared out as in rows.cuh, with a column for each feature. What is
// written for each entry takes a group of lanes for each entry and head.
#include "csrc/sparse/cuda/rows.cuh"
#include "csrc/sparse/messages_kernel.h"

namespace sparseloom {
namespace cuda {
namespace {

/// One feature of an entry of the walk.
template <typename T>
class Message {
 public:
  __device__ Message(const MessageInputs& inputs, int64_t row, int64_t entry, int64_t head,
                     int64_t feature)
      : inputs_(inputs), feature_(feature) {
    const int64_t other = inputs.walk.column_base(row) + inputs.walk.col[entry];
    const int64_t place = inputs.place_of(entry);
    target_ = (inputs.is_transposed() ? other : row) * inputs.width() + feature;
    z_ = read<T>(inputs.sources, (inputs.is_transposed() ? row : other) * inputs.width() + feature);
    if (inputs.targets != nullptr) {
      z_ += read<T>(inputs.targets, target_);
    }
    if (inputs.edges != nullptr) {
      z_ += edge_term(inputs.edge_row_of(place) * inputs.edge_dim, feature);
    }
    weight_ = inputs.weights != nullptr ? read<T>(inputs.weights, place * inputs.heads + head) : 1;
  }

  __device__ T bent() const { return z_ > 0 ? z_ : z_ * static_cast<T>(inputs_.slope); }
  __device__ T value() const { return weight_ * bent(); }

  /// `y`, or 0 if the message is not its row's extreme.
  __device__ T upstream() const {
    const bool counts =
        inputs_.extremes == nullptr || value() == read<T>(inputs_.extremes, target_);
    return counts ? read<T>(inputs_.y, inputs_.is_y_shared ? feature_ : target_) : 0;
  }

  __device__ T gradient() const {
    return upstream() * (z_ > 0 ? weight_ : weight_ * static_cast<T>(inputs_.slope));
  }

 private:
  __device__ T edge_term(int64_t edge, int64_t feature) const {
    if (inputs_.projection == nullptr) {
      return read<T>(inputs_.edges, edge + feature);
    }
    T sum = 0;
#pragma unroll 4
    for (int64_t d = 0; d < inputs_.edge_dim; ++d) {
      sum += read<T>(inputs_.edges, edge + d) *
             read<T>(inputs_.projection, d * inputs_.width() + feature);
    }
    return sum;
  }

  const MessageInputs& inputs_;
  int64_t feature_;
  int64_t target_;
  T z_;
  T weight_;
};

/// Calls `visit(message)` for this thread's entries. Returns where the thread writes the row's
/// result, or -1 if another does.
template <typename T, bool is_block, typename Visit>
__device__ int64_t visit_messages(const MessageInputs& inputs, Team<is_block> team, const Row& row,
                                  int64_t tile, const Visit& visit) {
  const int64_t feature = tile * team.width() + team.column();
  if (!row.exists || feature >= inputs.width()) {
    return -1;
  }
  const int64_t head = feature / inputs.dim;
#pragma unroll 1
  for (int64_t i = team.slice(); i < row.length; i += team.depth()) {
    visit(Message<T>(inputs, row.index, row.begin + i, head, feature));
  }
  return team.slice() == 0 ? row.index * inputs.width() + feature : -1;
}

template <typename T, bool of_gradients>
struct MessageSums {
  static constexpr Join kJoin = Join::Once;
  MessageInputs inputs;
  void* out;

  template <bool is_block>
  __device__ void operator()(Team<is_block> team, const Row& row, int64_t tile) const {
    T total = 0;
    const int64_t place = visit_messages<T>(inputs, team, row, tile, [&](const Message<T>& each) {
      total += of_gradients ? each.gradient() : each.value();
    });
    total = team.reduce(total, Sum());
    if (team.join_sums(total) && place >= 0) {
      write<T>(out, place, total);
    }
  }
};

/// The largest of some values, and how many reach it. `ties` is NaN if any value is.
template <typename T>
struct Largest {
  T value = -kInfinity<T>;
  T ties = 0;

  __device__ void add(T other) {
    ties = std::isnan(other) ? other : ties * (other <= value) + (other >= value);
    value = Max()(value, other);
  }

  template <bool is_block>
  __device__ Largest merged(Team<is_block> team) const {
    const T all = team.reduce(value, Max());
    return {all, team.reduce(ties * (value == all), Sum())};
  }
};

template <typename T>
struct MessageExtremes {
  static constexpr Join kJoin = Join::Once;
  MessageExtremesArgs args;

  template <bool is_block>
  __device__ void operator()(Team<is_block> team, const Row& row, int64_t tile) const {
    const T sign = args.is_minimum ? -1 : 1;
    Largest<T> largest;
    const int64_t place =
        visit_messages<T>(args.inputs, team, row, tile,
                          [&](const Message<T>& each) { largest.add(sign * each.value()); });
    largest = largest.merged(team);
    const auto merge = [&](const Largest<T>& own) { return own.merged(team); };
    if (team.join(largest, Largest<T>{}, merge) && place >= 0) {
      const bool is_nan = std::isnan(largest.ties);
      write<T>(args.out, place, largest.ties > 0 ? sign * largest.value : largest.ties);
      write<T>(args.ties, place, is_nan ? 0 : largest.ties);
    }
  }
};

/// The entry and head of a thread's group of `2^bits` lanes, counted from the entry `first`.
struct HeadOfEntry {
  __device__ HeadOfEntry(const MessageInputs& inputs, int bits, int64_t first)
      : entry(first + (thread_index() >> bits) / inputs.heads),
        head((thread_index() >> bits) % inputs.heads),
        lanes(1 << bits) {}

  __device__ int lane() const { return threadIdx.x & (lanes - 1); }

  /// Calls `visit(feature, message)` for this lane's features.
  template <typename T, typename Visit>
  __device__ void for_each(const MessageInputs& inputs, const Visit& visit) const {
    const int64_t row = row_of(inputs.walk.crow, inputs.walk.flat_rows(), entry);
#pragma unroll 1
    for (int64_t i = lane(); i < inputs.dim; i += lanes) {
      const int64_t feature = head * inputs.dim + i;
      visit(feature, Message<T>(inputs, row, entry, head, feature));
    }
  }

  int64_t entry;
  int64_t head;
  int lanes;
};

template <typename T>
__device__ void score_messages(const MessageScoresArgs& args, int bits) {
  const HeadOfEntry own(args.inputs, bits, 0);
  const bool exists = own.entry < args.inputs.walk.nnz;
  T total = 0;
  if (exists) {
    own.for_each<T>(args.inputs, [&](int64_t, const Message<T>& each) {
      total += each.upstream() * each.bent();
    });
  }
  total = warp_reduce(total, Sum(), own.lanes);
  if (exists && own.lane() == 0) {
    write<T>(args.out, own.entry * args.inputs.heads + own.head, total);
  }
}

template <typename T>
__device__ void write_edge_gradients(const EdgeGradientsArgs& args, int bits) {
  const HeadOfEntry own(args.inputs, bits, args.first);
  if (const int64_t i = own.entry - args.first; i < args.count) {
    const int64_t out_row = args.out_rows.data != nullptr ? args.out_rows[i] : i;
    own.for_each<T>(args.inputs, [&](int64_t feature, const Message<T>& each) {
      write<T>(args.out, out_row * args.inputs.width() + feature, each.gradient());
    });
  }
}

template <typename Op>
void for_each_row_of_walk(CudaContext& context, const MessageInputs& inputs, const Op& op) {
  for_each_row(context, inputs.walk.crow, inputs.walk.flat_rows(), inputs.walk.nnz,
               tiling_for(inputs.width()), op);
}

/// A lane takes about four features, which share its search for the entry's row.
template <auto kernel, typename Args>
void for_each_head_of_entry(CudaContext& context, const Args& args, int64_t entries) {
  const int bits = std::max(lane_bits(ceil_div(args.inputs.dim, 4)), 1);
  launch<kernel>(context, grid_for(entries * args.inputs.heads << bits), args, bits);
}

}  // namespace
}  // namespace cuda

template <>
void run_cuda(const MessageSumsArgs& args, CudaContext& context) {
  const MessageInputs& inputs = args.inputs;
  dispatch_math(inputs.dtype, [&]<typename T>() {
    if (args.values != nullptr) {
      cuda::for_each_row_of_walk(context, inputs, cuda::MessageSums<T, false>{inputs, args.values});
    }
    if (args.gradients != nullptr) {
      cuda::for_each_row_of_walk(context, inputs,
                                 cuda::MessageSums<T, true>{inputs, args.gradients});
    }
  });
}

template <>
void run_cuda(const MessageExtremesArgs& args, CudaContext& context) {
  dispatch_math(args.inputs.dtype, [&]<typename T>() {
    cuda::for_each_row_of_walk(context, args.inputs, cuda::MessageExtremes<T>{args});
  });
}

template <>
void run_cuda(const MessageScoresArgs& args, CudaContext& context) {
  dispatch_math(args.inputs.dtype, [&]<typename T>() {
    cuda::for_each_head_of_entry<cuda::score_messages<T>>(context, args, args.inputs.walk.nnz);
  });
}

template <>
void run_cuda(const EdgeGradientsArgs& args, CudaContext& context) {
  dispatch_math(args.inputs.dtype, [&]<typename T>() {
    cuda::for_each_head_of_entry<cuda::write_edge_gradients<T>>(context, args, args.count);
  });
}

}  // namespace sparseloom
