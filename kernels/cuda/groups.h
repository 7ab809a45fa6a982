// The CUDA kernels of group and instance norms as the binding sees them.
#pragma once

#include <cuda_runtime.h>

#include "../common/groups.h"
#include "plan.h"

namespace abnkit::cuda {

// Every slab is cut by the same plan, and all run in one launch.
struct GroupRun {
  Plan plan;
  int64_t blocks;           // of all slabs
  ParameterSums* weighted;  // (groups): see through_statistics
  double* partials;         // (slabs, plan.partials(), 3)
};

// A kernel of its own merges the sums, so there can be as many splits as fill the card twice.
// `dtype` gives the size of a pack.
inline Plan group_plan(const Groups& groups, DType dtype, const Card& card) {
  const Shape& shape = groups.layer.shape;
  const Plan plan = tiled(shape, dtype, kMostTilePacks, shape.outer == 1);
  const int64_t places = 4 * int64_t(card.multiprocessors);
  return split_for_sums(plan, std::max<int64_t>(places / (plan.tiles * groups.slabs), 1));
}

template <DType kDType>
struct GroupKernels {
  static void run(const GroupRun& run, const GroupForward& problem, cudaStream_t stream);
  static void run(const GroupRun& run, const GroupBackward& problem, cudaStream_t stream);
};

}  // namespace abnkit::cuda
