// The packed forms, on the exact kernels' tiles, plans and launches. A thread's pack is an octet.
#pragma once

#include "launch.cuh"

namespace abnkit::cuda {

// Adding this rounds a small float to an integer, which is then in its low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr unsigned kRounderBits = 0x4b400000;

class Codec {
 public:
  using Codes = Pack<uint8_t, kOctet>;

  ABN_DEVICE explicit Codec(Activation kind)
      : zero_(kRounder + zero_code(kind)),
        levels_(zero_code(kind) - 1),
        per_level_(has_kink(kind) ? 1.0f / 63 : 1.0f / 127),
        side_bits_(has_kink(kind) ? 0x80808080u : 0) {}

  // Elements outside `valid` must be 0.
  ABN_DEVICE Codes encode(const float (&values)[kOctet], unsigned sides, int& byte) const {
    float largest = 0;
#pragma unroll
    for (int e = 0; e < kOctet; ++e) {
      if (fits(values[e])) largest = fmaxf(largest, fabsf(values[e]));
    }
    byte = scale_byte(largest);
    const float steps = __fdividef(levels_, scale_of(byte));
    const auto code = [&](int e) {
      return fits(values[e]) ? bits_of(fmaf(values[e], steps, zero_)) : 0;
    };
    Codes codes;
#pragma unroll
    for (int e = 0; e < kOctet; e += 4) {
      const unsigned word = __byte_perm(__byte_perm(code(e), code(e + 1), 0x40),
                                        __byte_perm(code(e + 2), code(e + 3), 0x40), 0x5410);
      // The product moves each of four bits to the top of a byte.
      codes.set_raw(e / 4, word | ((sides >> e & 15) * 0x10204080u & side_bits_));
    }
    return codes;
  }

  ABN_DEVICE void decode(const Codes& codes, int byte, float (&values)[kOctet]) const {
    const float step = scale_of(byte) * per_level_;
#pragma unroll
    for (int e = 0; e < kOctet; ++e) {
      const unsigned word = codes.raw<unsigned>(e / 4) & ~side_bits_;
      const float code = float_from(__byte_perm(word, kRounderBits, 0x7650 + e % 4));
      values[e] = (code - zero_) * (code == kRounder ? NAN : step);
    }
  }

  // Means nothing without a kink, where backward_on_side does not mind.
  static ABN_DEVICE bool side(const Codes& codes, int e) {
    return has(codes.raw<unsigned>(e / 4), e % 4 * 8 + 7);
  }

 private:
  static ABN_DEVICE bool fits(float value) { return fabsf(value) <= kLargestScale; }

  float zero_, levels_, per_level_;
  unsigned side_bits_;
};

ABN_DEVICE unsigned byte_of(const uint8_t* bytes, const Place& place) {
  return place.valid ? bytes[uint64_t(place.at) / kOctet] : 0;
}

// The input, and the sides in place of the residual.
struct SavedSides {
  template <class Tile, class Visit>
  static ABN_DEVICE void for_each(const Tile& tile, const Backward& problem, const Visit& visit) {
    constexpr int kBatch = Tile::kBatch;
    tile.template for_each_batch<kBatch>([&](const Place(&places)[kBatch]) {
      typename Tile::Values x[kBatch], grad[kBatch];
      unsigned sides[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        x[u] = tile.load(problem.saved, places[u]);
        grad[u] = tile.load(problem.grad, places[u]);
        sides[u] = byte_of(problem.packed.sides, places[u]);
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (!places[u].valid) continue;
        Recovered<float> elements[kOctet];
        Tile::with_own_activation(problem.layer, [&](const auto& act) {
#pragma unroll
          for (int e = 0; e < kOctet; ++e) {
            elements[e] = {x[u][e] - tile.coefficients(e).centre,
                           backward_on_side(act, has(sides[u], e), 0.0f, grad[u][e])};
          }
        });
        visit(places[u], elements);
      }
    });
  }
};

struct SavedCodes {
  template <class Tile, class Visit>
  static ABN_DEVICE void for_each(const Tile& tile, const Backward& problem, const Visit& visit) {
    constexpr int kBatch = Tile::kBatch;
    const Codec codec(problem.layer.activation);
    tile.template for_each_batch<kBatch>([&](const Place(&places)[kBatch]) {
      typename Tile::Values grad[kBatch], residual[kBatch];
      Codec::Codes codes[kBatch];
      unsigned scales[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        codes[u] = tile.template load<Stash::Ignore, uint8_t>(problem.packed.codes, places[u]);
        scales[u] = byte_of(problem.packed.scales, places[u]);
        grad[u] = tile.load(problem.grad, places[u]);
        residual[u] = tile.load(Tile::kRectifier ? nullptr : problem.residual, places[u]);
      }
#pragma unroll
      for (int u = 0; u < kBatch; ++u) {
        if (!places[u].valid) continue;
        float values[kOctet];
        codec.decode(codes[u], scales[u], values);
        Recovered<float> elements[kOctet];
        Tile::with_own_activation(problem.layer, [&](const auto& act) {
#pragma unroll
          for (int e = 0; e < kOctet; ++e) {
            const float y =
                pre_activation_of_normalised(values[e], residual[u][e], tile.coefficients(e));
            elements[e] = {values[e],
                           backward_on_side(act, Codec::side(codes[u], e), y, grad[u][e])};
          }
        });
        visit(places[u], elements);
      }
    });
  }
};

template <class Tile>
ABN_DEVICE void share_for_packing(Tile& tile, const Run& run, const Forward& problem, bool own) {
  const Channel channel = find_channel(tile, run, problem, own);
  tile.share(tile.leads() ? packing_coefficients(channel) : Coefficients<float>{}, kInverted, 0);
}

// One thread has to write all of an octet. So of a planar tensor, a tile takes the octets that
// start in its rows, with what they hold of the next channel.
template <class Tile>
ABN_DEVICE Place as_octet(Place place, const Shape& shape) {
  if (Tile::kPlanar && !place.whole) {
    place.valid = has(place.valid, 0) ? Tile::first_elements(shape.numel() - place.at) : 0;
  }
  return place;
}

// As normalise, and it writes the sides, or the codes and scales. `next` is the channel after a
// planar tile's.
template <class Tile>
ABN_DEVICE void pack(const Tile& tile, const Forward& problem, const Coefficients<float>& next) {
  using Values = typename Tile::Values;
  constexpr int kBatch = Tile::kBatchOfTwo;
  const Shape& shape = problem.layer.shape;
  const Codec codec(problem.layer.activation);
  tile.template for_each_batch<kBatch>([&](const Place(&places)[kBatch]) {
    Values x[kBatch], residual[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      x[u] = tile.load(problem.x, as_octet<Tile>(places[u], shape));
      residual[u] = tile.load(problem.residual, as_octet<Tile>(places[u], shape));
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const Place place = as_octet<Tile>(places[u], shape);
      if (!place.valid) continue;
      float y[kOctet], values[kOctet];
#pragma unroll
      for (int e = 0; e < kOctet; ++e) {
        Coefficients<float> channel = tile.coefficients(e);
        if (Tile::kPlanar && !has(places[u].valid, e)) channel = next;
        y[e] = pre_activation(x[u][e], residual[u][e], channel);
        values[e] = has(place.valid, e) ? normalised(x[u][e], channel) : 0;
      }
      Values out;
      unsigned sides = 0;
      Tile::with_own_activation(problem.layer, [&](const auto& act) {
        out = Values::of([&](int e) { return act.value(y[e]); });
#pragma unroll
        for (int e = 0; e < kOctet; ++e) sides |= unsigned(is_off(act, y[e])) << e;
      });
      tile.store(problem.out, place, out);
      const uint64_t octet = uint64_t(place.at) / kOctet;
      if (problem.packed.sides) {
        problem.packed.sides[octet] = uint8_t(sides & place.valid);
      } else {
        int byte;
        tile.store(problem.packed.codes, place, codec.encode(values, sides, byte));
        problem.packed.scales[octet] = uint8_t(byte);
      }
    }
  });
}

template <class Tile>
ABN_KERNEL(Tile::kResidentBlocks)
packing_kernel(const Run run, const Forward problem) {
  const Shape& shape = run.plan.shape;
  count_settled_batch(run, problem);
  Tile tile(run.plan, Order::Backwards);
  Coefficients<float> next{};
  if (Tile::kPlanar && shape.inner % kOctet != 0) {
    Tile neighbour(run.plan, unsigned(tile.channel_at(0) + 1) % unsigned(shape.channels));
    share_for_packing(neighbour, run, problem, false);
    next = neighbour.coefficients(0);
    __syncthreads();  // all have read the neighbour's coefficients
  }
  share_for_packing(tile, run, problem, true);
  if (tile.leads() && tile.first_of_channel()) problem.slots[tile.channel()] = kInverted;
  pack(tile, problem, next);
}

template <class Tile>
ABN_KERNEL(Tile::kResidentBlocks)
unpacking_kernel(const Run run, const Forward problem) {
  using Values = typename Tile::Values;
  constexpr int kBatch = Tile::kBatch;
  Tile tile(run.plan, Order::Backwards);
  Coefficients<float> leader{};
  if (tile.leads()) {
    leader = recovery_coefficients<float>(channel_at(problem, tile.channel()), kNormalised);
  }
  tile.share(leader, kInverted, 0);

  const Codec codec(problem.layer.activation);
  tile.template for_each_batch<kBatch>([&](const Place(&places)[kBatch]) {
    Values residual[kBatch];
    Codec::Codes codes[kBatch];
    unsigned scales[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      codes[u] = tile.template load<Stash::Ignore, uint8_t>(problem.packed.codes, places[u]);
      scales[u] = byte_of(problem.packed.scales, places[u]);
      residual[u] = tile.load(problem.residual, places[u]);
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (!places[u].valid) continue;
      float y[kOctet];
      codec.decode(codes[u], scales[u], y);
#pragma unroll
      for (int e = 0; e < kOctet; ++e) {
        y[e] = pre_activation_of_normalised(y[e], residual[u][e], tile.coefficients(e));
      }
      Values out;
      Tile::with_own_activation(problem.layer, [&](const auto& act) {
        out = Values::of([&](int e) { return act.value(y[e]); });
      });
      tile.store(problem.out, places[u], out);
    }
  });
}

template <DType kDType>
void PackedKernels<kDType>::run(const Passes& passes, const Forward& problem) {
  using T = Stored<kDType>;
  prepare_statistics<T, kOctet>(passes, problem);
  with_tile<T, kOctet>(passes.second.plan, problem.layer.activation, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    launch_tiles(problem.x ? packing_kernel<Tile> : unpacking_kernel<Tile>, passes.second,
                 passes.stream, problem);
  });
}

template <DType kDType>
void PackedKernels<kDType>::run(const Passes& passes, const Backward& given) {
  Backward problem = given;
  // Once the sides are known, the two have the same slopes.
  if (problem.layer.activation == Activation::Relu6) problem.layer.activation = Activation::Relu;
  with_tile<Stored<kDType>, kOctet>(passes.first.plan, problem.layer.activation, [&](auto* tile) {
    using Tile = std::remove_pointer_t<decltype(tile)>;
    if constexpr (Tile::kRectifier) {
      if (problem.packed.sides) return stream_backward<Tile, SavedSides>(passes, problem);
    }
    stream_backward<Tile, SavedCodes>(passes, problem);
  });
}

}  // namespace abnkit::cuda
