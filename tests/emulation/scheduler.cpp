// Runs a grid on one OS thread, with a fiber for each thread of the current block.
//
// A thread runs until it meets a shuffle or barrier, and a warp until it meets a barrier. That is
// the widest skew a GPU allows, so a missing barrier shows as a wrong result. Blocks, and the
// threads of successive blocks, run forwards or backwards, to show it from both sides.
#include <cuda_runtime.h>

#include <array>
#include <span>
#include <stdexcept>
#include <string>

dim3 threadIdx, blockIdx, blockDim, gridDim;

// swapcontext would make a system call at every switch.
extern "C" void emulation_switch_stack(void** save, void* load);
asm(R"(
  .pushsection .text
  .globl emulation_switch_stack
emulation_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

// The sanitizer does not know the fibers' stacks, and torch keeps memory until exit.
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "detect_stack_use_after_return=0:detect_leaks=0";
}
extern "C" [[gnu::weak, gnu::visibility("default")]] void __asan_unpoison_memory_region(
    const volatile void* address, size_t size);

namespace emulation {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackWords = 8192 + 8;  // The odd size spreads the stacks over the cache.
constexpr int kSavedRegisters = 6;

enum class State { AtWarpSync, AtBarrier, Finished };

struct Fiber {
  void* stack_pointer;
  State state = State::Finished;
  Site site;
  unsigned mask;
  uint64_t value;
};

struct alignas(16) Stack {
  void* words[kStackWords];
};

std::array<Fiber, kMaxThreads> fibers;
std::array<Stack, kMaxThreads> stacks;
void* scheduler_stack_pointer;
const std::function<void()>* thread_body;
std::array<uint64_t, kWarpSize + 1> exchanged;  // each lane's value, then their lowest bits
int block_votes;

void suspend(State state, Site site, unsigned mask, uint64_t value) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber = {nullptr, state, site, mask, value};
  emulation_switch_stack(&fiber.stack_pointer, scheduler_stack_pointer);
}

void fiber_main() {
  (*thread_body)();
  suspend(State::Finished, {}, 0, 0);
}

void start(unsigned thread) {
  Stack& stack = stacks[thread];
  // It was abandoned after an error.
  if (fibers[thread].state != State::Finished && &__asan_unpoison_memory_region != nullptr) {
    __asan_unpoison_memory_region(&stack, sizeof(stack));
  }
  void** top = std::end(stack.words);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(&fiber_main);
  fibers[thread].stack_pointer = static_cast<void*>(top - 2 - kSavedRegisters);
}

std::string place(const Fiber& fiber) {
  return fiber.state == State::Finished
             ? "the end"
             : fiber.site.file_name() + (":" + std::to_string(fiber.site.line()));
}

State common_state(std::span<const Fiber> group, const char* name) {
  const Fiber& first = group.front();
  for (const Fiber& fiber : group) {
    if (fiber.state != first.state || fiber.site.line() != first.site.line()) {
      throw std::logic_error(std::string("a ") + name + " diverged: some threads reached " +
                             place(first) + " and others " + place(fiber));
    }
  }
  return first.state;
}

/// Runs a warp up to the next barrier, or to its end.
void run_warp(unsigned warp, bool backwards) {
  const auto lanes = std::span(fibers).subspan(warp * kWarpSize, kWarpSize);
  while (true) {
    for (unsigned i = 0; i < kWarpSize; ++i) {
      threadIdx.x = warp * kWarpSize + (backwards ? kWarpSize - 1 - i : i);
      emulation_switch_stack(&scheduler_stack_pointer, fibers[threadIdx.x].stack_pointer);
    }
    if (common_state(lanes, "warp") != State::AtWarpSync) {
      return;
    }
    exchanged.back() = 0;
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      if (lanes[lane].mask != ~0U) {
        throw std::logic_error("only full masks are emulated: " + place(lanes[lane]));
      }
      exchanged[lane] = lanes[lane].value;
      exchanged.back() |= (lanes[lane].value & 1) << lane;
    }
  }
}

void run_block() {
  static bool backwards = false;
  backwards = !backwards;
  const auto threads = std::span(fibers).first(blockDim.x);
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    start(thread);
  }
  const unsigned warps = blockDim.x / kWarpSize;
  do {
    for (unsigned i = 0; i < warps; ++i) {
      run_warp(backwards ? warps - 1 - i : i, backwards);
    }
    block_votes = 0;
    for (const Fiber& fiber : threads) {
      block_votes += static_cast<int>(fiber.value);
    }
  } while (common_state(threads, "block") != State::Finished);
}

}  // namespace

void run_grid(dim3 grid, dim3 block, const std::function<void()>& thread) {
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 || grid.y > 65535 || grid.z != 1 ||
      block.x == 0 || block.x > kMaxThreads || block.x % kWarpSize != 0 || block.y * block.z != 1) {
    throw std::logic_error("invalid launch configuration");
  }
  // Not in turns, or the second kernel of an op would always get the same order.
  static unsigned launches = 0;
  const bool backwards = std::popcount(++launches) % 2 == 1;
  gridDim = grid;
  blockDim = block;
  threadIdx = {0, 0, 0};
  thread_body = &thread;
  const uint64_t blocks = uint64_t{grid.x} * grid.y;
  for (uint64_t i = 0; i < blocks; ++i) {
    const uint64_t index = backwards ? blocks - 1 - i : i;
    blockIdx = dim3(index % grid.x, index / grid.x, 0);
    run_block();
  }
}

const uint64_t* exchange_in_warp(unsigned mask, uint64_t value, Site site) {
  suspend(State::AtWarpSync, site, mask, value);
  return exchanged.data();
}

int count_in_block(bool vote, Site site) {
  suspend(State::AtBarrier, site, 0, vote);
  return block_votes;
}

}  // namespace emulation
