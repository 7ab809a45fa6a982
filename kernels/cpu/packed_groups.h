// Group norms with 8-bit inputs. Each slab goes through BatchNorm's packed passes, with a table of
// its own.
#pragma once

#include <vector>

#include "backend.h"
#include "channel_array.h"

namespace abnkit::cpu {

// The passes multiply a group's sums by each channel's weight, so none may be 0.
constexpr double kLeastWeight = 1e-30;

// Calls visit(groups, slab, table) for each slab.
template <class Visit>
void for_each_packed_slab(const Groups& given, double least_weight, const Visit& visit) {
  const Groups groups = given.layer.shape.inner > 1 ? given.as_one_slab() : given;
  const int64_t channels = groups.layer.shape.channels;
  std::vector<double> table(kTableRows * channels);
  for (int64_t slab = 0; slab < groups.slabs; ++slab) {
    for (int64_t c = 0; c < channels; ++c) {
      Channel channel = channel_at(groups, column_at(groups, slab * channels + c));
      if (std::fabs(channel.weight) < least_weight) channel.weight = least_weight;
      store_channel(table.data(), channels, c, channel);
    }
    visit(groups, slab, table.data());
  }
}

template <class Data>
void advance(Data*& tensor, int64_t bytes) {
  using Byte = std::conditional_t<std::is_const_v<Data>, const uint8_t, uint8_t>;
  if (tensor) tensor = static_cast<Byte*>(tensor) + bytes;
}

template <class Pass, class... Tensors>
void move_to_slab(Pass& pass, const Layer& layer, int64_t slab, Tensors*&... tensors) {
  const int64_t start = slab * layer.shape.numel();
  pass.layer = layer;
  (advance(tensors, start * (layer.dtype == DType::Float32 ? 4 : 2)), ...);
  advance(pass.packed.codes, start);
  advance(pass.packed.scales, start / kOctet);
}

inline void run_packed_groups(const GroupForward& problem) {
  for_each_packed_slab(problem.groups, 0, [&](const Groups& groups, int64_t slab, double* table) {
    Forward pass = problem.as_pass();
    move_to_slab(pass, groups.layer, slab, pass.x, pass.residual, pass.out);
    pass.table = table;
    run_packed(pass);
  });
}

inline void run_packed_groups(const GroupBackward& problem) {
  std::vector<ParameterSums> totals(problem.groups.channels);
  const auto visit = [&](const Groups& groups, int64_t slab, const double* table) {
    const int64_t channels = groups.layer.shape.channels;
    std::vector<double> sums(3 * channels, 1.0);
    Backward pass = problem.as_pass();
    move_to_slab(pass, groups.layer, slab, pass.grad, pass.residual, pass.grad_x,
                 pass.grad_residual);
    pass.table = table;
    if (problem.needs_sums()) {
      Backward summing = pass;
      summing.grad_x = summing.grad_residual = nullptr;
      summing.sums_out = sums.data();
      run_packed(summing);
    }
    const auto weight = [&](int64_t c) { return load_channel(table, channels, c).weight; };
    for (int64_t first = 0; first < channels; first += groups.size) {
      ParameterSums weighted{};
      for (int64_t c = first; c < first + groups.size; ++c) {
        const GradientSums own = load_sums(sums.data(), channels, c);
        totals[c % groups.channels].add({own.bias, own.weight, 0});
        weighted.add({own.bias, own.weight, 0}, weight(c));
      }
      const double count = double(groups.size * groups.layer.shape.count());
      for (int64_t c = first; c < first + groups.size; ++c) {
        const GradientSums shared{count, weighted.bias / weight(c), weighted.weight / weight(c)};
        store_sums(sums.data(), channels, c, shared);
      }
    }
    pass.sums = sums.data();
    run_packed(pass);
  };
  for_each_packed_slab(problem.groups, kLeastWeight, visit);
  for (int64_t c = 0; c < problem.groups.channels; ++c) {
    store_gradients<Arrays>(problem, c, totals[c]);
  }
}

}  // namespace abnkit::cpu
