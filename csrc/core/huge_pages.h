// Memory for what is reached at random, where small pages would miss the TLB at every visit.
#pragma once

#include <cstdlib>
#include <new>

namespace sparseloom {

/// In huge pages if it is large enough and the system has them. Null if there is no memory;
/// otherwise for `std::free`.
void* new_block(size_t bytes);

template <typename T>
struct HugePageAllocator {
  using value_type = T;

  T* allocate(size_t count) {
    void* data = new_block(count * sizeof(T));
    return data != nullptr ? static_cast<T*>(data) : throw std::bad_alloc();
  }
  void deallocate(T* data, size_t /*count*/) { std::free(data); }
  bool operator==(const HugePageAllocator&) const = default;
};

}  // namespace sparseloom
