// A tile of one slab of a group norm, over which BatchNorm's loops run as they are.
#pragma once

#include "groups.h"
#include "tile.cuh"

namespace abnkit::cuda {

// SiLU, which follows most group norms, gets kernels of its own, as the rectifiers do.
enum class Family { Silu, Rectifier, Prelu, Any };

template <class Element, bool kIsPlanar, Family kIsOf, int kValues = Pack<Element>::kSize>
class SlabTile : public Tile<Element, kIsPlanar,
                             kIsOf == Family::Silu || kIsOf == Family::Rectifier, kValues> {
 public:
  using Base = typename SlabTile::Tile;
  using A = typename Base::A;
  static constexpr Family kFamily = kIsOf;

  // Backward `has_input`, as if every channel had been kept. Forward has none to keep.
  ABN_DEVICE SlabTile(const GroupRun& run, Order order, bool has_input)
      : Base(run.plan, block_in(run, order) % unsigned(run.plan.blocks()), order),
        slab_(block_in(run, order) / unsigned(run.plan.blocks())),
        plan_(run.plan),
        has_input_(has_input) {}

  template <class Visit>
  static ABN_DEVICE void with_own_activation(const Layer& layer, const Visit& visit) {
    if constexpr (kFamily == Family::Silu) {
      visit(Silu<A>(0));
    } else if constexpr (kFamily == Family::Prelu) {
      visit(Prelu<A>(0));
    } else {
      Base::with_own_activation(layer, visit);
    }
  }

  ABN_DEVICE unsigned kept() const { return has_input_ ? Base::Values::kWhole : 0; }
  ABN_DEVICE int64_t start() const { return slab_ * plan_.shape.numel(); }

  // A leader's.
  ABN_DEVICE Column column_in(const Groups& groups) const {
    return column_at(groups, slab_ * plan_.shape.channels + this->channel());
  }

  // The places are in the whole tensor.
  template <int kCount, class Visit>
  ABN_DEVICE void for_each_batch(const Visit& visit) const {
    const int64_t first = start();
    Base::template for_each_batch<kCount>([&](const Place(&in_slab)[kCount]) {
      Place places[kCount];
#pragma unroll
      for (int u = 0; u < kCount; ++u) {
        places[u] = in_slab[u];
        places[u].at += first;
      }
      visit(places);
    });
  }

  // Leaders only.
  ABN_DEVICE void store_partial(const GroupRun& run, double a, double b, double c) const {
    double* partial = run.partials + 3 * (slab_ * plan_.partials() + this->partial());
    partial[0] = a, partial[1] = b, partial[2] = c;
  }

 private:
  static ABN_DEVICE unsigned block_in(const GroupRun& run, Order order) {
    return order == Order::Forwards ? blockIdx.x : unsigned(run.blocks) - 1 - blockIdx.x;
  }

  const unsigned slab_;
  const Plan& plan_;
  const bool has_input_;
};

}  // namespace abnkit::cuda
