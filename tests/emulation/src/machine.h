// The emulated card, as the binding and the tests see it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulation {

// tests/emulation/card.py mirrors this.
struct Machine {
  int64_t multiprocessors, shared_bytes;
  int64_t order;                       // of threads and blocks; each launch takes the next one
  int64_t launches;                    // this and the rest are running totals
  int64_t vector_bytes, scalar_bytes;  // moved to or from global memory, scratch aside
  int64_t scratch_bytes;
  int64_t lane_slots;    // 32 for each load or store of a warp's busiest lane, scratch aside
  int64_t checks_races;  // a switch, since it is slow
};

extern "C" __attribute__((visibility("default"))) Machine abnkit_machine;

// Kernels may touch only the buffers allowed since the last forget_buffers.
void allow(const void* start, size_t bytes, bool writable);
void allow_scratch(const void* start, size_t bytes);
void forget_buffers();

}  // namespace emulation
