// The CPU kernels as the binding sees them. Each dtype is compiled in a file of its own.
#pragma once

#include <functional>

#include "../common/groups.h"
#include "../common/packing.h"

namespace abnkit::cpu {

// Called at most once, with the number of kept channels. Returns room for them.
using AllocateKept = std::function<void*(int64_t)>;

template <class T>
struct Kernels {
  static void moments(const Shape& shape, const void* x, double* moments);
  static void forward(const Forward& problem, const AllocateKept& allocate_kept);
  static void backward(const Backward& problem);
  static void group_forward(const GroupForward& problem);
  static void group_backward(const GroupBackward& problem);
};

void run_packed(const Packing& problem);

}  // namespace abnkit::cpu
