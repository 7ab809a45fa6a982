// The CUDA kernels as the binding sees them. Each dtype is compiled in a file of its own.
#pragma once

#include <cuda_runtime.h>

#include "../common/packing.h"
#include "plan.h"

namespace abnkit::cuda {

// Scratch memory on the device, carved from one allocation.
struct Workspace {
  int64_t partial_count;  // splits * width, of the pass that takes the sums
  double* partials;       // (partial_count, 2), then (partial_count) for a third sum
  double* spread;         // (4, channels): a batch's moments, and the residual's mean square
  double* centres;        // (channels): what the survey took off, which x may no longer tell
  int64_t* counters;      // the batches, and those that any channel skipped, before this one
  float* risk;       // (channels): a gain that is over the limit or NaN, -1 if constant, else 0
  int32_t* skipped;  // (channels): whether the running statistics left this batch out

  static int64_t doubles(const Plan& plan) {
    return 3 * plan.partials() + 6 * plan.shape.channels + 2;
  }

  Workspace(const Plan& plan, double* memory)
      : partial_count(plan.partials()),
        partials(memory),
        spread(partials + 3 * partial_count),
        centres(spread + 4 * plan.shape.channels),
        counters(reinterpret_cast<int64_t*>(centres + plan.shape.channels)),
        risk(reinterpret_cast<float*>(counters + 2)),
        skipped(reinterpret_cast<int32_t*>(risk + plan.shape.channels)) {}
};

struct Run {
  Plan plan;
  Workspace work;
};

struct Kept {
  void* data;  // (outer, capacity, inner)
  int64_t capacity;
};

inline int streams_of(const Forward& problem) { return problem.residual ? 2 : 1; }
inline int streams_of(const Backward& problem) { return problem.residual ? 3 : 2; }

// Whether the blocks of the normalising pass work out their own channels' statistics. Otherwise a
// kernel before it does: because all channels compete to be kept, or because there is no survey to
// put the counters aside.
ABN_INLINE bool settles_late(const Plan& plan, const Forward& problem) {
  return !problem.rebuilds && !problem.invert && !problem.moments && plan.steps > 0 &&
         !plan.on_chip();
}

// `first` is the pass that takes sums, and `second` the one that writes the results.
struct Passes {
  Run first, second;
  cudaStream_t stream;
};

template <DType kDType>
struct Kernels {
  static void moments(const Passes& passes, const void* x, double* moments);
  static void statistics(const Passes& passes, const Forward& problem);
  // Forward is in two parts, so that a first call can count `risk` in between.
  static void begin_forward(const Passes& passes, const Forward& problem);
  static void end_forward(const Passes& passes, const Forward& problem, Kept kept);
  static void backward(const Passes& passes, const Backward& problem);
};

// Their plans go by octets.
template <DType kDType>
struct PackedKernels {
  static void run(const Passes& passes, const Forward& problem);
  static void run(const Passes& passes, const Backward& problem);
};

}  // namespace abnkit::cuda
