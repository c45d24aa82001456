// The bags of all features form one range of work, which threads split by entries times columns.
#pragma once

#include <algorithm>
#include <ranges>
#include <span>

#include "csrc/core/parallel.h"

namespace sparseloom {
inline namespace CPU_CAPABILITY {

/// Calls `body(job, first_bag, last_bag)` for pieces that cover all bags of all jobs.
template <typename Job, typename Body>
void for_each_piece(std::span<const Job> jobs, const Body& body) {
  const auto work_before = [](const Job& job, int64_t bag) {
    return (job.bags.begin(bag) + bag) * job.dim;
  };
  int64_t total = 0;
  for (const Job& job : jobs) {
    total += work_before(job, job.bags.count);
  }
  parallel_for_pieces(total, kGrainSize, 1, [&](int64_t begin, int64_t end) {
    for (const Job& job : jobs) {
      const auto first_bag_from = [&](int64_t work) {
        const auto bags = std::views::iota(int64_t{0}, job.bags.count);
        const auto is_before = [&](int64_t bag) { return work_before(job, bag) < work; };
        return static_cast<int64_t>(std::ranges::partition_point(bags, is_before) - bags.begin());
      };
      const int64_t work = work_before(job, job.bags.count);
      if (begin < work && end > 0) {
        body(job, first_bag_from(begin), first_bag_from(end));
      }
      begin -= work;
      end -= work;
    }
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace sparseloom
