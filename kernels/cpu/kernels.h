// Picks the walker for a shape and runs the kernel on it.
#pragma once

#include "backward.h"
#include "column_walker.h"
#include "forward.h"
#include "groups.h"
#include "plane_walker.h"

namespace abnkit::cpu {

template <class T>
bool has_long_planes(const Shape& shape) {
  return shape.inner >= kLanes<T>;
}

template <class T, class Walker>
void measure_moments(const Shape& shape, const void* x, double* moments) {
  const Walker walker(shape);
  Surveyor<T, Walker> surveyor(walker, shape, static_cast<const T*>(x), nullptr);
  walker.for_each_group([&](Range group) { surveyor.measure(group); });
  for (int64_t c = 0; c < shape.channels; ++c) {
    store_moments(moments, shape.channels, c, surveyor.moments(c));
  }
}

template <class T>
void Kernels<T>::moments(const Shape& shape, const void* x, double* moments) {
  if (has_long_planes<T>(shape)) return measure_moments<T, PlaneWalker<T>>(shape, x, moments);
  measure_moments<T, ColumnWalker<T>>(shape, x, moments);
}

template <class T>
void Kernels<T>::forward(const Forward& problem, const AllocateKept& allocate_kept) {
  if (has_long_planes<T>(problem.layer.shape)) {
    return ForwardRun<T, PlaneWalker<T>>(problem).run(allocate_kept);
  }
  ForwardRun<T, ColumnWalker<T>>(problem).run(allocate_kept);
}

template <class T>
void Kernels<T>::backward(const Backward& problem) {
  if (has_long_planes<T>(problem.layer.shape)) return BackwardRun<T, PlaneWalker<T>>(problem).run();
  BackwardRun<T, ColumnWalker<T>>(problem).run();
}

template <class T, class Visit>
void walk_slabs(const Groups& groups, const Visit& visit) {
  if (has_long_planes<T>(groups.layer.shape)) {
    return for_each_slab<T, PlaneWalker<T>>(groups.as_one_slab(), visit);
  }
  for_each_slab<T, ColumnWalker<T>>(groups, visit);
}

template <class T>
void Kernels<T>::group_forward(const GroupForward& problem) {
  for (int64_t c = 0; !problem.rebuilds && c < problem.groups.channels; ++c) {
    copy_parameters<Arrays>(problem, c);
  }
  walk_slabs<T>(problem.groups, [&](auto&& slab) { slab.forward(problem); });
}

template <class T>
void Kernels<T>::group_backward(const GroupBackward& problem) {
  const Groups& groups = problem.groups;
  std::vector<ParameterSums> columns(groups.columns());
  walk_slabs<T>(groups, [&](auto&& slab) { slab.backward(problem, columns.data()); });
  if (!problem.wants_parameters()) return;
  for (int64_t start = groups.channels; start < groups.columns(); start += groups.channels) {
    for (int64_t c = 0; c < groups.channels; ++c) columns[c].add(columns[start + c]);
  }
  for (int64_t c = 0; c < groups.channels; ++c) store_gradients<Arrays>(problem, c, columns[c]);
}

}  // namespace abnkit::cpu
