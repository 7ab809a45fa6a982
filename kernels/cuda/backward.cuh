// Backward. Streaming: sums_kernel, totals_kernel, apply_kernel. On chip: one kernel.
#pragma once

#include "../common/steps.h"
#include "tile.cuh"

namespace abnkit::cuda {

// Leaders publish their coefficients: for grad_x too if `sums` is given.
template <class Tile>
ABN_DEVICE void share_backward(Tile& tile, const Backward& problem, const GradientSums* sums) {
  using A = typename Tile::A;
  Coefficients<A> leader{};
  int32_t slot = kInverted;
  if (tile.leads()) {
    slot = slot_of(problem, tile.channel());
    const Channel channel = channel_to_recover(problem, tile.channel(), slot);
    leader = sums ? gradient_coefficients<A>(channel, slot, *sums)
                  : recovery_coefficients<A>(channel, slot);
  }
  tile.share(leader, slot, problem.kept_channels);
}

// What was saved, but the input for kept channels.
template <Stash kStash, class Tile>
ABN_DEVICE Pack<typename Tile::T> load_source(const Tile& tile, const Backward& problem,
                                              const Place& place) {
  using T = typename Tile::T;
  const unsigned wanted = kStash != Stash::Use && problem.slots ? tile.kept() & place.valid : 0;
  const T* kept = static_cast<const T*>(problem.kept);
  if (Tile::kPlanar && wanted) return load_pack(kept + tile.kept_index(place, 0), wanted);
  Pack<T> pack = tile.template load<kStash>(problem.saved, place, 0);
  if (!Tile::kPlanar && wanted) {
#pragma unroll
    for (int e = 0; e < Tile::kPack; ++e) {
      if (has(wanted, e)) pack.set_raw(e, kept[tile.kept_index(place, e)]);
    }
  }
  return pack;
}

// Hands `visit` each pack's place and its recovered elements.
template <Stash kStash, class Tile, class Visit>
ABN_DEVICE void for_each_recovered(const Tile& tile, const Backward& problem, const Visit& visit) {
  using A = typename Tile::A;
  using T = typename Tile::T;
  constexpr int kBatch = kStash == Stash::Use ? 1 : 2;
  tile.template for_each_batch<kBatch>([&](const Place(&places)[kBatch]) {
    // With eight channels' coefficients in registers, none are left to load residuals ahead.
    constexpr bool kAhead = Tile::kEach < 8;
    Pack<T> source[kBatch], grad[kBatch], residual[kBatch];
    const auto load_residual = [&](int u) {
      residual[u] = tile.template load<kStash>(problem.residual, places[u], 2);
    };
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      source[u] = load_source<kStash>(tile, problem, places[u]);
      grad[u] = tile.template load<kStash>(problem.grad, places[u], 1);
      if (kAhead || u == 0) load_residual(u);
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (!kAhead && u > 0) load_residual(u);
      tile.template keep_for_later<kStash>(problem.saved, places[u], 0, source[u]);
      tile.template keep_for_later<kStash>(problem.grad, places[u], 1, grad[u]);
      tile.template keep_for_later<kStash>(problem.residual, places[u], 2, residual[u]);
      Recovered<A> elements[Tile::kPack];
      Tile::with_own_activation(problem.layer, [&](const auto& act) {
#pragma unroll
        for (int e = 0; e < Tile::kPack; ++e) {
          const Coefficients<A>& channel = tile.coefficients(e);
          if constexpr (std::decay_t<decltype(act)>::kInvertible) {
            if (!has(tile.kept(), e)) {
              elements[e] = from_output(source[u][e], residual[u][e], grad[u][e], channel, act);
              continue;
            }
          }
          elements[e] = from_input(source[u][e], residual[u][e], grad[u][e], channel, act);
        }
      });
      visit(places[u], elements);
    }
  });
}

// Leaders get their column's sums of grad_y and of grad_y * centred.
template <Stash kStash, class Tile>
ABN_DEVICE Sums<typename Tile::A, 2> backward_sums(const Tile& tile, const Backward& problem) {
  Sums<typename Tile::A, 2> sums[Tile::kEach] = {};
  for_each_recovered<kStash>(tile, problem, [&](const Place& place, const auto& elements) {
#pragma unroll
    for (int e = 0; e < Tile::kPack; ++e) {
      if (!has(place.valid, e)) continue;
      sums[e % Tile::kEach].of[0] += elements[e].grad_y;
      sums[e % Tile::kEach].of[1] += elements[e].grad_y * elements[e].centred;
    }
  });
  return tile.reduce(sums);
}

template <Stash kStash, class Tile>
ABN_DEVICE void backward_apply(const Tile& tile, const Backward& problem) {
  using T = typename Tile::T;
  for_each_recovered<kStash>(tile, problem, [&](const Place& place, const auto& elements) {
    Pack<T> pack{};
    if (problem.grad_x) {
#pragma unroll
      for (int e = 0; e < Tile::kPack; ++e) {
        pack.set(e, input_gradient(elements[e], tile.coefficients(e), problem.layer.training));
      }
      store_pack(static_cast<T*>(problem.grad_x) + place.at, place.valid, pack);
    }
    if (problem.grad_residual) {
#pragma unroll
      for (int e = 0; e < Tile::kPack; ++e) pack.set(e, elements[e].grad_y);
      store_pack(static_cast<T*>(problem.grad_residual) + place.at, place.valid, pack);
    }
  });
}

template <class Tile>
ABN_KERNEL(Tile::kResidentBlocks)
sums_kernel(const Run run, const Backward problem) {
  Tile tile(run.plan);
  share_backward(tile, problem, nullptr);
  const auto sums = backward_sums<Stash::Ignore>(tile, problem);
  if (tile.leads()) store_partial(run, tile.partial(), sums);
}

template <class T>
ABN_KERNEL(1)
totals_kernel(const Run run, const Backward problem) {
  const Sums<double, 2> sums = add_partials<2>(run);
  const int64_t c = own_channel(run.plan);
  if (c < 0) return;
  store_sums(run.work.spread, run.plan.shape.channels, c,
             settle_gradients<Arrays, Wide<T>>(problem, c, sums.of[0], sums.of[1]));
}

template <class Tile>
ABN_KERNEL(Tile::kResidentBlocks)
apply_kernel(const Run run, const Backward problem) {
  Tile tile(run.plan);
  GradientSums sums{1, 0, 0};
  if (tile.leads() && problem.layer.training && problem.grad_x) {
    const int64_t channels = run.plan.shape.channels, c = tile.channel();
    // Every block does this, and a local batch's count needs no load.
    const double* rows = run.work.spread;
    sums = problem.sums ? load_sums(problem.sums, channels, c)
                        : GradientSums{double(run.plan.shape.count()), rows[channels + c],
                                       rows[2 * channels + c]};
  }
  share_backward(tile, problem, &sums);
  backward_apply<Stash::Ignore>(tile, problem);
}

template <class Tile>
ABN_KERNEL(Tile::kResidentBlocks)
backward_on_chip_kernel(const Run run, const Backward problem) {
  Tile tile(run.plan);
  share_backward(tile, problem, nullptr);
  const auto raw = backward_sums<Stash::Fill>(tile, problem);
  GradientSums sums{};
  if (tile.leads()) {
    const int64_t c = tile.channel();
    sums = settle_gradients<Arrays, typename Tile::A>(problem, c, raw.of[0], raw.of[1]);
    if (problem.sums) sums = load_sums(problem.sums, run.plan.shape.channels, c);
  }
  share_backward(tile, problem, &sums);
  backward_apply<Stash::Use>(tile, problem);
}

}  // namespace abnkit::cuda
