// The four passes over an input that is kept in 8 bits, for one Patch. A backend's `Tile` moves
// vectors V of float32 over the patch. It has up to kColumns columns, each with channels of its
// own:
//   get(row, column), put(row, column, value)   one float a channel
//   across(value, merge)                        merges all that belongs to the same channel
//   sweep(visit)                                calls visit(column, place) for each vector
// A place has load, store, load_codes, store_codes, load_sides and store_sides, which touch only
// the elements that exist, and valid_or(value, otherwise), which replaces the others.
#pragma once

#include <type_traits>

#include "packing.h"

#ifdef __CUDACC__
#define ABN_PASS __device__ __forceinline__
#define ABN_SELDOM __device__ __forceinline__
#else
#define ABN_PASS ABN_INLINE
#define ABN_SELDOM __attribute__((noinline))
#endif

namespace abnkit {

// Chooses the activation as it runs, so that the passes are not compiled once for each.
template <class V>
struct AnyActivation {
  using M = Math<V>;
  using Mask = decltype(V(0) > V(0));
  Activation kind;
  float param;

  ABN_PASS bool is_leaky() const { return kind <= Activation::LeakyRelu; }

  ABN_PASS V value(V y) const {
    if (kind == Activation::Relu) return Relu<V>(0).value(y);
    return is_leaky() ? Compare<V>::if_positive(y, y, y * V(param)) : curved_value(kind, param, y);
  }

  // The bit that is kept: whether y is off the piece that passes the gradient on.
  ABN_PASS Mask is_off(V y) const {
    if (kind == Activation::Relu6) return (y <= V(0)) | (y >= V(6));
    if (kind == Activation::Hardswish) return (y <= V(-3)) | (y >= V(3));
    return y <= V(0);
  }

  // `y` is approximate, so it must not choose the side. Straight pieces never ask for it.
  template <class GetY>
  ABN_PASS V backward(Mask off, V grad, const GetY& y) const {
    if (kind == Activation::Relu || kind == Activation::Relu6) return M::select(off, V(0), grad);
    if (is_leaky()) return M::select(off, grad * V(param), grad);
    return curved_backward(kind, param, off, y(), grad);
  }

  static ABN_SELDOM V curved_value(Activation kind, float param, V y) {
    return with_activation<V>(kind, param, [&](const auto& act) { return act.value(y); });
  }

  static ABN_SELDOM V curved_backward(Activation kind, float param, Mask off, V y, V grad) {
    if (kind == Activation::Elu)
      return M::select(off, Elu<V>(param).backward(at_most(y, V(0)), grad), grad);
    if (kind == Activation::Hardswish) {
      return M::select(off, M::select(y > V(0), grad, V(0)), Hardswish<V>::ramp(y, grad));
    }
    return with_activation<V>(kind, param, [&](const auto& act) { return act.backward(y, grad); });
  }
};

template <class T, class Tile>
class PackedPasses {
 public:
  ABN_PASS PackedPasses(const Packing& problem, const Tile& tile)
      : problem_(problem),
        tile_(tile),
        act_{problem.layer.activation, float(problem.layer.param)},
        channels_(problem.blocks.channels),
        ranges_(problem.ranges + 2 * tile.patch.block * channels_) {}

  template <PackedPass kPass>
  ABN_PASS void run() {
    for (int j = 0; j < tile_.columns(); ++j) {
      const auto row = [&](int index) {
        return tile_.get(problem_.coefficients + index * channels_, j);
      };
      Column& column = columns_[j];
      column.channel.centre = kPass == PackedPass::Pack ? row(kCentre) : V(0);
      column.channel.scale = row(kScale);
      column.channel.shift = row(kShift);
      if (kPass == PackedPass::Pack) continue;
      column.low = tile_.get(ranges_, j);
      column.step = tile_.get(ranges_ + channels_, j);
      if (kPass == PackedPass::Unpack) continue;
      column.channel.tilt = row(kTilt);
      column.channel.offset = row(kOffset);
    }
    if constexpr (kPass == PackedPass::Pack) pack();
    if constexpr (kPass == PackedPass::Unpack) unpack();
    if constexpr (kPass == PackedPass::Sums) sums();
    if constexpr (kPass == PackedPass::Apply) apply();
  }

 private:
  using V = typename Tile::V;
  using M = Math<V>;
  static constexpr int kColumns = Tile::kColumns;

  struct Column {
    Coefficients<V> channel;
    V low, step;
  };

  template <class Place>
  ABN_PASS V read(const Place& place, const void* tensor) const {
    return tensor ? place.load(static_cast<const T*>(tensor)) : V(0);
  }

  template <class Place>
  ABN_PASS void write(const Place& place, void* tensor, V value) const {
    if (tensor) place.store(static_cast<T*>(tensor), value);
  }

  // Sets each column's `low`, and for `step` its inverse.
  ABN_PASS void find_ranges() {
    const V infinity(INFINITY);
    V low[kColumns], high[kColumns], poison[kColumns];
    for (int j = 0; j < tile_.columns(); ++j) {
      low[j] = infinity;
      high[j] = V(-INFINITY);
      poison[j] = V(0);
    }
    tile_.sweep([&](int j, const auto& place) {
      const V centred = read(place, problem_.x) - columns_[j].channel.centre;
      low[j] = at_most(low[j], place.valid_or(centred, low[j]));
      high[j] = at_least(high[j], place.valid_or(centred, high[j]));
      poison[j] = M::fma(centred, V(0), poison[j]);
    });
    for (int j = 0; j < tile_.columns(); ++j) {
      // A value that is not finite makes the range infinite, and then every code means NaN.
      const V own = M::select(poison[j] <= V(0), low[j], V(-INFINITY));
      const V lowest = tile_.across(own, [](V a, V b) { return at_most(a, b); });
      const V highest = tile_.across(high[j], [](V a, V b) { return at_least(a, b); });
      const V step = (highest * V(0.5f) - lowest * V(0.5f)) * V(2.0f / 255);  // cannot overflow
      tile_.put(ranges_, j, lowest);
      tile_.put(ranges_ + channels_, j, step);
      columns_[j].low = lowest;
      columns_[j].step = M::select(step >= V(FLT_MIN), V(1) / step, V(0));
    }
  }

  ABN_PASS void pack() {
    find_ranges();
    tile_.sweep([&](int j, const auto& place) {
      const Column& column = columns_[j];
      const V x = read(place, problem_.x);
      const V y = pre_activation(x, read(place, problem_.residual), column.channel);
      const V code = M::fma(x - column.channel.centre - column.low, column.step, V(0.5f));
      place.store_codes(problem_.codes, Compare<V>::if_positive(code, at_most(code, V(255)), V(0)));
      if (problem_.sides) place.store_sides(problem_.sides, act_.is_off(y));
      write(place, problem_.out, act_.value(y));
    });
  }

  template <class Place>
  ABN_PASS V centred(int j, const Place& place) const {
    return M::fma(place.load_codes(problem_.codes), columns_[j].step, columns_[j].low);
  }

  template <class Place>
  ABN_PASS V y_of(int j, const Place& place, V centred) const {
    const Coefficients<V>& channel = columns_[j].channel;
    return M::fma(centred, channel.scale, channel.shift) + read(place, problem_.residual);
  }

  template <class Place>
  ABN_PASS Recovered<V> recover(int j, const Place& place) const {
    const V x = centred(j, place);
    const auto off = problem_.sides ? place.load_sides(problem_.sides) : V(0) > V(0);
    return {x, act_.backward(off, read(place, problem_.grad), [&] { return y_of(j, place, x); })};
  }

  ABN_PASS void unpack() {
    tile_.sweep([&](int j, const auto& place) {
      write(place, problem_.out, act_.value(y_of(j, place, centred(j, place))));
    });
  }

  ABN_PASS void sums() {
    V bias[kColumns], weight[kColumns];
    for (int j = 0; j < tile_.columns(); ++j) bias[j] = weight[j] = V(0);
    tile_.sweep([&](int j, const auto& place) {
      const Recovered<V> element = recover(j, place);
      bias[j] = bias[j] + place.valid_or(element.grad_y, V(0));
      weight[j] = weight[j] + place.valid_or(element.grad_y * element.centred, V(0));
    });
    float* partials = problem_.partials + 2 * tile_.patch.block * channels_;
    for (int j = 0; j < tile_.columns(); ++j) {
      const auto add = [](V a, V b) { return a + b; };
      const Coefficients<V>& normal = columns_[j].channel;
      const V sum = tile_.across(bias[j], add), centred_sum = tile_.across(weight[j], add);
      tile_.put(partials, j, sum);
      tile_.put(partials + channels_, j, M::fma(centred_sum, normal.tilt, sum * normal.offset));
    }
  }

  ABN_PASS void apply() {
    tile_.sweep([&](int j, const auto& place) {
      const Recovered<V> element = recover(j, place);
      write(place, problem_.out,
            input_gradient(element, columns_[j].channel, problem_.sums != nullptr));
      write(place, problem_.grad_residual, element.grad_y);
    });
  }

  const Packing& problem_;
  const Tile& tile_;
  AnyActivation<V> act_;
  int64_t channels_;
  float* ranges_;  // this block's
  Column columns_[kColumns];
};

// Calls `visit` with the pass as a type, whose `value` is a constant.
template <class Visit>
void with_pass(PackedPass pass, const Visit& visit) {
  using P = PackedPass;
  switch (pass) {
    case P::Pack: return visit(std::integral_constant<P, P::Pack>());
    case P::Unpack: return visit(std::integral_constant<P, P::Unpack>());
    case P::Sums: return visit(std::integral_constant<P, P::Sums>());
    default: return visit(std::integral_constant<P, P::Apply>());
  }
}

}  // namespace abnkit
