// Backward. Streaming: sums_kernel, then apply_kernel, whose blocks each add up the sums for their
// own channels; or totals_kernel, if only the sums are wanted. On chip: one kernel.
//
// A `Source` reads what forward saved. Its for_each(tile, problem, visit) hands `visit` each pack's
// place and its Recovered elements.
#pragma once

#include "../common/steps.h"
#include "tile.cuh"

namespace abnkit::cuda {

// The input, or the output and the kept channels. With no residual there are registers for more
// loads in flight.
template <bool kResidual, Stash kStash = Stash::Ignore>
struct SavedTensor {
  template <class Tile, class Visit>
  static ABN_DEVICE void for_each(const Tile& tile, const Backward& problem, const Visit& visit) {
    using A = typename Tile::A;
    constexpr bool kTight = kStash == Stash::Ignore && Tile::kBatchOfTwo < Tile::kBatch;
    constexpr int kBatchOfThree = kTight ? 1 : 2;
    constexpr int kBatch = kStash == Stash::Use ? 1 : kResidual ? kBatchOfThree : Tile::kBatchOfTwo;
    const void* addend = kResidual ? problem.residual : nullptr;
    tile.template for_each_batch<kBatch>([&](const Place(&places)[kBatch]) {
      typename Tile::Values source[kBatch], grad[kBatch], residual[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        source[u] = load_source(tile, problem, places[u]);
        grad[u] = tile.template load<kStash>(problem.grad, places[u], 1);
        residual[u] = tile.template load<kStash>(addend, places[u], 2);
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (!places[u].valid) continue;
        if constexpr (!Tile::kPlanar) put_kept_in(source[u], tile, problem, places[u]);
        tile.template keep_for_later<kStash>(problem.saved, places[u], 0, source[u]);
        tile.template keep_for_later<kStash>(problem.grad, places[u], 1, grad[u]);
        tile.template keep_for_later<kStash>(addend, places[u], 2, residual[u]);
        Recovered<A> elements[Tile::kPack];
        Tile::with_own_activation(problem.layer, [&](const auto& act) {
#pragma unroll
          for (int e = 0; e < Tile::kPack; ++e) {
            const Coefficients<A>& channel = tile.coefficients(e);
            const A added = kResidual ? residual[u][e] : A(-0.0);  // which costs no addition
            if constexpr (std::decay_t<decltype(act)>::kInvertible) {
              if (!has(tile.kept(), e)) {
                elements[e] = from_output(source[u][e], added, grad[u][e], channel, act);
                continue;
              }
            }
            elements[e] =
                from_input(source[u][e], added, grad[u][e], channel, for_channel(act, channel));
          }
        });
        visit(places[u], elements);
      }
    });
  }

 private:
  // The elements to take from the kept tensor. The stash has them in already.
  template <class Tile>
  static ABN_DEVICE unsigned wanted(const Tile& tile, const Backward& problem, const Place& place) {
    const bool stashed = kStash == Stash::Use && place.whole;
    return problem.slots && !stashed ? tile.kept() & place.valid : 0;
  }

  template <class Tile>
  static ABN_DEVICE typename Tile::Values load_source(const Tile& tile, const Backward& problem,
                                                      const Place& place) {
    if (Tile::kPlanar && wanted(tile, problem, place)) {
      const auto* kept = static_cast<const typename Tile::T*>(problem.kept);
      return load_pack(kept + tile.kept_index(place, 0), place.valid);
    }
    return tile.template load<kStash>(problem.saved, place, 0);
  }

  template <class Tile>
  static ABN_DEVICE void put_kept_in(typename Tile::Values& pack, const Tile& tile,
                                     const Backward& problem, const Place& place) {
    const unsigned elements = wanted(tile, problem, place);
    if (!elements) return;
    const auto* kept = static_cast<const typename Tile::T*>(problem.kept);
    // Unrolled, this rare case would hold each element's address in registers throughout.
#pragma unroll 1
    for (int e = 0; e < Tile::kPack; ++e) {
      if (has(elements, e)) pack.replace(e, kept[tile.kept_index(place, e)]);
    }
  }
};

template <class Tile>
ABN_DEVICE void share_for_sums(Tile& tile, const Backward& problem) {
  using A = typename Tile::A;
  Coefficients<A> leader{};
  int32_t slot = kInverted;
  if (tile.leads()) {
    slot = slot_of(problem, tile.channel());
    leader = recovery_coefficients<A>(channel_to_recover(problem, tile.channel(), slot), slot);
  }
  tile.share(leader, slot, problem.kept_channels);
}

// From the leaders' sums of grad_y and of grad_y * centred, which count if needs_sums. One leader
// of each channel also writes its parameters' gradients.
template <class Tile>
ABN_DEVICE void share_for_apply(Tile& tile, const Backward& problem, double sum,
                                double centred_sum) {
  using A = typename Tile::A;
  const Shape& shape = problem.layer.shape;
  Coefficients<A> leader{};
  int32_t slot = kInverted;
  if (tile.leads()) {
    const int64_t c = tile.channel();
    slot = slot_of(problem, c);
    const Channel channel = channel_to_recover(problem, c, slot);
    const auto own = gradient_sums(shape.count(), sum, centred_sum, normaliser<A>(channel, slot));
    if (tile.first_of_channel()) store_gradients<Arrays>(problem, c, own);
    const GradientSums sums = problem.sums ? load_sums(problem.sums, shape.channels, c) : own;
    leader = gradient_coefficients<A>(channel, slot, sums);
  }
  tile.share(leader, slot, problem.kept_channels);
}

// Leaders get their column's sums of grad_y and of grad_y * centred.
template <class Source, class Tile>
ABN_DEVICE Sums<typename Tile::A, 2> backward_sums(const Tile& tile, const Backward& problem) {
  Sums<typename Tile::A, 2> sums[Tile::kEach] = {};
  Source::for_each(tile, problem, [&](const Place& place, const auto& elements) {
#pragma unroll
    for (int e = 0; e < Tile::kPack; ++e) {
      if (!has(place.valid, e)) continue;
      sums[e % Tile::kEach].of[0] += elements[e].grad_y;
      sums[e % Tile::kEach].of[1] += elements[e].grad_y * elements[e].centred;
    }
  });
  return tile.reduce(sums);
}

template <class Source, class Tile>
ABN_DEVICE void backward_apply(const Tile& tile, const Backward& problem) {
  using Values = typename Tile::Values;
  Source::for_each(tile, problem, [&](const Place& place, const auto& elements) {
    if (problem.grad_x) {
      tile.store(problem.grad_x, place, Values::of([&](int e) {
                   return input_gradient(elements[e], tile.coefficients(e), problem.layer.training);
                 }));
    }
    if (problem.grad_residual) {
      tile.store(problem.grad_residual, place,
                 Values::of([&](int e) { return elements[e].grad_y; }));
    }
  });
}

template <class Tile, class Source>
ABN_KERNEL(Tile::kResidentBlocks)
sums_kernel(const Run run, const Backward problem) {
  Tile tile(run.plan);
  share_for_sums(tile, problem);
  const auto sums = backward_sums<Source>(tile, problem);
  if (tile.leads()) store_partial(run, tile.partial(), sums);
}

template <class T>
ABN_KERNEL(1)
totals_kernel(const Run run, const Backward problem) {
  const Sums<double, 2> sums = add_partials<2>(run);
  const int64_t c = own_channel(run.plan);
  if (c >= 0) settle_gradients<Arrays, Wide<T>>(problem, c, sums.of[0], sums.of[1]);
}

template <class Tile, class Source>
ABN_KERNEL(Tile::kResidentBlocks)
apply_kernel(const Run run, const Backward problem) {
  Tile tile(run.plan, Order::Backwards);
  const Sums<double, 2> sums = needs_sums(problem) ? tile.merge_partials(run) : Sums<double, 2>{};
  share_for_apply(tile, problem, sums.of[0], sums.of[1]);
  backward_apply<Source>(tile, problem);
}

template <class Tile>
ABN_KERNEL(Tile::kResidentBlocks)
backward_on_chip_kernel(const Run run, const Backward problem) {
  Tile tile(run.plan);
  share_for_sums(tile, problem);
  const auto sums = backward_sums<SavedTensor<true, Stash::Fill>>(tile, problem);
  share_for_apply(tile, problem, sums.of[0], sums.of[1]);
  backward_apply<SavedTensor<true, Stash::Use>>(tile, problem);
}

}  // namespace abnkit::cuda
