// Runs a kernel's blocks one after another, and a block's threads as fibers.
//
// A warp runs as far as it can, up to a block's barrier, before the next one starts. So a missing
// barrier shows: in one order or another, a warp reads shared memory that is still poison.
//
// The library is compiled with -fsanitize=kernel-address, which only makes the compiler report each
// load and store to the functions at the end of this file. That checks every access of a kernel
// with no help from the kernel's source.
//
// With `checks_races`, each byte also remembers who last wrote and read it in this launch. Two
// threads race if one writes, and no barrier of a block that they share lies between them.
#include "machine.h"

#include <cuda_runtime.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <unordered_map>
#include <vector>

#define UNCHECKED __attribute__((no_sanitize("kernel-address")))

dim3 threadIdx, blockIdx;
// The linker's bounds of this library.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];

namespace {
constexpr int kThreads = 1024, kWarp = 32, kStackBytes = 32 << 10, kSharedBytes = 1 << 20;
}

namespace abnkit::cuda {
uint4 shared_memory[kSharedBytes / sizeof(uint4)];
}

namespace emulation {

Machine abnkit_machine{4, 96 << 10, 0, 0, 0, 0, 0, 0, 0};

namespace {

enum class State { Ready, AtShuffle, AtBarrier, Done };

struct Fiber {
  jmp_buf context;  // switching with swapcontext would cost a system call
  bool started;
  State state;
  int distance, accesses;
  uint64_t given, taken;
  alignas(16) char stack[kStackBytes];
};

struct Buffer {
  uintptr_t start, end;
  bool writable, scratch;
};

struct Visitor {
  static constexpr int kNobody = -1, kSeveral = -2;
  int block = kNobody, thread = 0, barriers = 0;
};

struct History {
  Visitor writer, reader;
};

Fiber fibers[kThreads];
jmp_buf scheduler;
void (*thread_body)();
bool in_kernel = false;
void* kernel_thread = nullptr;  // other threads run host code meanwhile, through the same hooks
const char* failure = nullptr;
size_t shared_in_use = 0;
Buffer buffers[32];
int buffer_count = 0;
std::unordered_map<const void*, int> opted_in;
int barriers = 0;  // that this block has passed
std::unordered_map<uintptr_t, std::array<History, 16>> global_history, shared_history;

UNCHECKED void pause(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  in_kernel = false;
  if (!_setjmp(fiber.context)) _longjmp(scheduler, 1);
  in_kernel = true;
}

UNCHECKED void fiber_main() {
  for (in_kernel = true;; pause(State::Done)) thread_body();
}

UNCHECKED __attribute__((noinline)) void resume(int thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  Fiber& fiber = fibers[thread];
  if (fiber.started) _longjmp(fiber.context, 1);
  fiber.started = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = fiber.stack;
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

// Forwards, backwards, or shuffled.
std::vector<int> in_order(int count, int64_t order) {
  std::vector<int> items(count);
  std::iota(items.begin(), items.end(), 0);
  if (order % 3 == 1) std::reverse(items.begin(), items.end());
  if (order % 3 == 2) std::shuffle(items.begin(), items.end(), std::minstd_rand(order));
  return items;
}

UNCHECKED void run_warp(int warp, const int* lanes) {
  Fiber* members = fibers + warp * kWarp;
  while (true) {
    int shuffling = 0;
    for (int i = 0; i < kWarp && !failure; ++i) {
      resume(warp * kWarp + lanes[i]);
      shuffling += members[lanes[i]].state == State::AtShuffle;
    }
    if (shuffling == 0 || failure) return;
    if (shuffling < kWarp) {
      failure = "only part of a warp reached a shuffle";
      return;
    }
    for (int lane = 0; lane < kWarp; ++lane) {
      const int source = lane + members[lane].distance;
      members[lane].taken = members[source < kWarp ? source : lane].given;
    }
  }
}

UNCHECKED void run_block(int threads, const int* warps, const int* lanes) {
  std::memset(abnkit::cuda::shared_memory, 0xff, shared_in_use);  // NaN in every float dtype
  if (!shared_history.empty()) shared_history.clear();
  for (barriers = 0;; ++barriers) {
    for (int i = 0; i < threads / kWarp && !failure; ++i) run_warp(warps[i], lanes);
    int waiting = 0;
    uint64_t votes = 0;
    for (int thread = 0; thread < threads; ++thread) {
      waiting += fibers[thread].state == State::AtBarrier;
      votes |= fibers[thread].given;
    }
    if (waiting == 0 || failure) return;
    if (waiting < threads) {
      failure = "only part of a block reached a barrier";
      return;
    }
    for (int thread = 0; thread < threads; ++thread) fibers[thread].taken = votes;
  }
}

UNCHECKED void count_lane_slots(int threads) {
  for (Fiber* members = fibers; members < fibers + threads; members += kWarp) {
    int most = 0;
    for (int lane = 0; lane < kWarp; ++lane) {
      if (members[lane].accesses > most) most = members[lane].accesses;
      members[lane].accesses = 0;
    }
    abnkit_machine.lane_slots += kWarp * most;
  }
}

UNCHECKED void fail(const char* why) {
  failure = why;
  pause(State::Done);  // never resumed: run() starts the fibers afresh
}

UNCHECKED bool races_with(const Visitor& other) {
  if (other.block == Visitor::kNobody) return false;
  if (other.block != int(blockIdx.x)) return true;
  return other.barriers == barriers && other.thread != int(threadIdx.x);
}

UNCHECKED void check_races(decltype(global_history)& histories, uintptr_t at, size_t size,
                           bool writes) {
  in_kernel = false;  // the map's own code is instrumented
  bool races = false;
  for (uintptr_t byte = at; byte < at + size; ++byte) {
    History& history = histories[byte / 16][byte % 16];
    races |= races_with(history.writer) || (writes && races_with(history.reader));
    Visitor& last = writes ? history.writer : history.reader;
    Visitor now{int(blockIdx.x), int(threadIdx.x), barriers};
    if (races_with(last)) (last.block == now.block ? now.thread : now.block) = Visitor::kSeveral;
    last = now;
  }
  in_kernel = true;
  if (races) fail("a race between threads");
}

UNCHECKED inline void check_access(uintptr_t at, size_t size, bool writes, bool atomic = false) {
  if (!in_kernel || __builtin_thread_pointer() != kernel_thread) return;
  if (at >= uintptr_t(__ehdr_start) && at < uintptr_t(_end)) {  // stacks, constants, shared memory
    const uintptr_t offset = at - uintptr_t(abnkit::cuda::shared_memory);
    if (offset >= kSharedBytes) return;
    if (offset + size > shared_in_use) fail("shared memory overrun");
    if (abnkit_machine.checks_races) check_races(shared_history, at, size, writes);
    return;
  }
  // A type's alignment divides its size: three doubles are copied one by one.
  const size_t width = size & -size;
  if (at % (width < 16 ? width : 16) != 0) fail("misaligned access");
  for (const Buffer* buffer = buffers; buffer < buffers + buffer_count; ++buffer) {
    if (at < buffer->start || at + size > buffer->end || (writes && !buffer->writable)) continue;
    if (buffer->scratch) {
      abnkit_machine.scratch_bytes += size;
    } else {
      (size >= 16 ? abnkit_machine.vector_bytes : abnkit_machine.scalar_bytes) += size;
      fibers[threadIdx.x].accesses += (size + 15) / 16;
    }
    if (abnkit_machine.checks_races && !atomic) check_races(global_history, at, size, writes);
    return;
  }
  fail(writes ? "write out of bounds" : "read out of bounds");
}

}  // namespace

void allow(const void* start, size_t bytes, bool writable) {
  if (start)
    buffers[buffer_count++] = {uintptr_t(start), uintptr_t(start) + bytes, writable, false};
}

void allow_scratch(const void* start, size_t bytes) {
  buffers[buffer_count++] = {uintptr_t(start), uintptr_t(start) + bytes, true, true};
}

void forget_buffers() { buffer_count = 0; }

UNCHECKED uint64_t shuffle_down(unsigned mask, uint64_t bits, int distance) {
  if (mask != 0xffffffffu) fail("only whole-warp shuffles are emulated");
  Fiber& fiber = fibers[threadIdx.x];
  fiber.given = bits;
  fiber.distance = distance;
  pause(State::AtShuffle);
  return fiber.taken;
}

UNCHECKED void exchange(unsigned long long* at, unsigned long long value) {
  check_access(uintptr_t(at), sizeof(value), true, true);
  *at = value;
}

cudaError_t opt_in(const void* kernel, int shared_bytes) {
  failure = "a kernel asked for more shared memory than the card has";
  if (shared_bytes > abnkit_machine.shared_bytes) return cudaErrorLaunchFailure;
  opted_in[kernel] = shared_bytes;
  return cudaSuccess;
}

cudaError_t run(const void* kernel, const cudaLaunchConfig_t& config, void (*thread)()) {
  const int threads = config.blockDim.x;
  shared_in_use = config.dynamicSmemBytes;
  failure = "the launch is outside the card's limits";
  if (config.gridDim.x == 0 || threads == 0 || threads > kThreads || threads % kWarp != 0 ||
      shared_in_use > size_t(std::max(48 << 10, opted_in[kernel]))) {
    return cudaErrorLaunchFailure;
  }
  failure = nullptr;
  thread_body = thread;
  kernel_thread = __builtin_thread_pointer();
  ++abnkit_machine.launches;
  if (!global_history.empty()) global_history.clear();
  const int64_t order = abnkit_machine.order++;
  const std::vector<int> warps = in_order(threads / kWarp, order), lanes = in_order(kWarp, order);
  for (const int block : in_order(config.gridDim.x, order)) {
    blockIdx.x = block;
    run_block(threads, warps.data(), lanes.data());
    count_lane_slots(threads);
    if (!failure) continue;
    for (Fiber& fiber : fibers) fiber.started = false;
    return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

}  // namespace emulation

UNCHECKED int __syncthreads_or(int vote) {
  emulation::Fiber& fiber = emulation::fibers[threadIdx.x];
  fiber.given = vote != 0;
  emulation::pause(emulation::State::AtBarrier);
  return int(fiber.taken);
}

const char* cudaGetErrorString(cudaError_t) { return emulation::failure; }

#define HOOK extern "C" UNCHECKED void
#define HOOKS(size)                                      \
  HOOK __asan_load##size##_noabort(void* at) {           \
    emulation::check_access(uintptr_t(at), size, false); \
  }                                                      \
  HOOK __asan_store##size##_noabort(void* at) {          \
    emulation::check_access(uintptr_t(at), size, true);  \
  }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
HOOK __asan_loadN_noabort(void* at, long size) {
  emulation::check_access(uintptr_t(at), size, false);
}
HOOK __asan_storeN_noabort(void* at, long size) {
  emulation::check_access(uintptr_t(at), size, true);
}
HOOK __asan_handle_no_return() {}
HOOK __asan_before_dynamic_init(const void*) {}
HOOK __asan_after_dynamic_init() {}
