// Group and instance norms: BatchNorm's passes with another table. A column is one channel of one
// sample. The passes sum each column, and the arithmetic here merges the columns of a group.
// abnkit/ops/groups.py says what each tensor holds.
#pragma once

#include "channel.h"
#include "prelu.h"

namespace abnkit {

// The tensor is `slabs` tensors of `layer.shape`, one after another.
struct Groups {
  Layer layer;
  int64_t slabs;
  int64_t channels;
  int64_t size;        // channels in a group
  double* statistics;  // (2, groups): mean and inv_std
  double* affine;      // (2, channels): weight and bias, and a third row for a PReLU's slope
  bool prelu;

  ABN_INLINE int64_t columns() const { return slabs * layer.shape.channels; }
  ABN_INLINE int64_t groups() const { return columns() / size; }

  // Planar samples are also one slab, in which every column is a channel.
  Groups as_one_slab() const {
    Groups joined = *this;
    if (layer.shape.outer != 1) return joined;
    joined.layer.shape.channels = columns();
    joined.slabs = 1;
    return joined;
  }
};

struct GroupForward {
  Groups groups;
  const void* x;
  const void* residual;  // may be out
  void* out;             // null for the tables alone
  ChannelArray weight, bias, slope;
  double eps;
  bool rebuilds;  // `statistics` and `affine` are an earlier forward's, and only read
  Packed packed;  // written

  // For BatchNorm's loops, which are given their coefficients apart.
  ABN_INLINE Forward as_pass() const {
    Forward pass{};
    pass.layer = groups.layer;
    pass.x = x, pass.residual = residual, pass.out = out;
    pass.packed.codes = packed.codes, pass.packed.scales = packed.scales;
    pass.rebuilds = true;
    return pass;
  }
};

struct GroupBackward {
  Groups groups;
  const void* grad;  // may be grad_x or grad_residual
  const void* x;
  const void* residual;  // may be grad_residual
  void* grad_x;
  void* grad_residual;
  ChannelArray grad_weight, grad_bias, grad_slope;
  Packed packed;  // with codes, there is no `x`

  ABN_INLINE Backward as_pass() const {
    Backward pass{};
    pass.layer = groups.layer;
    pass.grad = grad, pass.saved = x, pass.residual = residual;
    pass.grad_x = grad_x, pass.grad_residual = grad_residual;
    pass.packed.codes = packed.codes, pass.packed.scales = packed.scales;
    return pass;
  }

  ABN_INLINE int32_t slot() const { return packed.codes ? kNormalised : 0; }
  ABN_INLINE bool wants_parameters() const {
    return grad_weight.data || grad_bias.data || grad_slope.data;
  }
  ABN_INLINE bool needs_sums() const {
    return wants_parameters() || (grad_x && groups.layer.training);
  }
  ABN_INLINE bool needs_apply() const { return grad_x || grad_residual; }
};

template <class Arrays>
ABN_INLINE void copy_parameters(const GroupForward& problem, int64_t c) {
  const Groups& groups = problem.groups;
  groups.affine[c] = Arrays::get(problem.weight, c, 1);
  groups.affine[groups.channels + c] = Arrays::get(problem.bias, c, 0);
  if (groups.prelu) groups.affine[2 * groups.channels + c] = Arrays::get(problem.slope, c);
}

// Float64 has the digits to add columns up as deviations from one `centre` near the group's mean.
struct GroupMoments {
  double sum, squares;

  // Takes the sums of d and d^2 for d = x - centre - distance. It is linear, so a column may come
  // in parts, with its whole count in any one of them.
  ABN_INLINE void add(double count, double distance, double own_sum, double own_squares) {
    sum += own_sum + count * distance;
    squares += own_squares + distance * (2 * own_sum + count * distance);
  }
};

ABN_INLINE void store_statistics(const GroupForward& problem, int64_t group, double centre,
                                 const GroupMoments& total) {
  const Groups& groups = problem.groups;
  const double count = double(groups.size * groups.layer.shape.count());
  const Moments moments = shifted_moments(count, centre, total.sum, total.squares);
  groups.statistics[group] = moments.mean;
  groups.statistics[groups.groups() + group] = batch_inverse_std(moments, problem.eps);
}

// Where a column's values lie in the two tables.
struct Column {
  int64_t group, channel;
};

ABN_INLINE Column column_at(const Groups& groups, int64_t column) {
  return {column / groups.size, column % groups.channels};
}

ABN_INLINE Channel channel_at(const Groups& groups, const Column& at) {
  return {groups.statistics[at.group], groups.statistics[groups.groups() + at.group],
          groups.affine[at.channel], groups.affine[groups.channels + at.channel]};
}

template <class A>
ABN_INLINE Coefficients<A> column_coefficients(const Groups& groups, const Column& at,
                                               int32_t slot = 0) {
  Coefficients<A> coefficients = recovery_coefficients<A>(channel_at(groups, at), slot);
  if (groups.prelu) coefficients.slope = A(groups.affine[2 * groups.channels + at.channel]);
  return coefficients;
}

// A column's share of its parameters' gradients, or a sum of such shares.
struct ParameterSums {
  double bias, weight, slope;

  ABN_INLINE void add(const ParameterSums& other, double factor = 1) {
    bias += factor * other.bias;
    weight += factor * other.weight;
    slope += factor * other.slope;
  }
};

// From a column's sums of grad_y, of grad_y * centred, and of slope_gradient.
template <class A>
ABN_INLINE ParameterSums column_sums(const Channel& channel, double sum, double centred_sum,
                                     double slope_sum, int32_t slot = 0) {
  const GradientSums sums = gradient_sums(1, sum, centred_sum, normaliser<A>(channel, slot));
  return {sums.bias, sums.weight, slope_sum};
}

// The weight varies within a group, so it goes inside the means. With g = weight * grad_y,
// grad_x = inv_std * (g - mean(g) - normalised * mean(g * normalised)).
// `weighted` adds up the group's columns, each times its weight. Only tilt and offset are for use.
template <class A>
ABN_INLINE Coefficients<A> through_statistics(const Groups& groups, int64_t group,
                                              const ParameterSums& weighted, int32_t slot = 0) {
  const Channel unit{groups.statistics[group], groups.statistics[groups.groups() + group], 1, 0};
  const double count = double(groups.size * groups.layer.shape.count());
  return gradient_coefficients<A>(unit, slot, {count, weighted.bias, weighted.weight});
}

template <class Arrays>
ABN_INLINE void store_gradients(const GroupBackward& problem, int64_t c,
                                const ParameterSums& sums) {
  Arrays::set(problem.grad_weight, c, sums.weight);
  Arrays::set(problem.grad_bias, c, sums.bias);
  Arrays::set(problem.grad_slope, c, sums.slope);
}

}  // namespace abnkit
