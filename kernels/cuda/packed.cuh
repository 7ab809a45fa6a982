// The tiles of common/packed_passes.h for a GPU. One warp takes a whole patch, so it needs no
// shared memory and no barrier.
#pragma once

#include "../common/packed_passes.h"
#include "launcher.cuh"
#include "octet.cuh"

namespace abnkit::cuda {

// The first `count` elements of an octet.
struct OctetPlace {
  int64_t at, side_at;
  int count;

  ABN_DEVICE unsigned valid() const { return (1u << count) - 1; }

  template <class T>
  ABN_DEVICE Octet load(const T* from) const {
    Octet values;
#pragma unroll
    for (int first = 0; first < kOctet; first += Pack<T>::kSize) {
      const Pack<T> pack = load_pack(from + at + first, valid() >> first & Pack<T>::kWhole);
#pragma unroll
      for (int e = 0; e < Pack<T>::kSize; ++e) values.of[first + e] = pack[e];
    }
    return values;
  }

  template <class T>
  ABN_DEVICE void store(T* to, const Octet& values) const {
#pragma unroll
    for (int first = 0; first < kOctet; first += Pack<T>::kSize) {
      Pack<T> pack{};
#pragma unroll
      for (int e = 0; e < Pack<T>::kSize; ++e) pack.set(e, values.of[first + e]);
      store_pack(to + at + first, valid() >> first & Pack<T>::kWhole, pack);
    }
  }

  ABN_DEVICE bool is_word(const uint8_t* codes) const {
    return count == kOctet && reinterpret_cast<uintptr_t>(codes + at) % kOctet == 0;
  }

  ABN_DEVICE Octet load_codes(const uint8_t* from) const {
    uint64_t word = 0;
    if (is_word(from)) {
      word = *reinterpret_cast<const uint64_t*>(from + at);
    } else {
      for (int e = 0; e < count; ++e) word |= uint64_t(from[at + e]) << 8 * e;
    }
    return Octet::from([&](int e) { return float(unsigned(word >> 8 * e) & 255); });
  }

  ABN_DEVICE void store_codes(uint8_t* to, const Octet& codes) const {
    uint64_t word = 0;
#pragma unroll
    for (int e = 0; e < kOctet; ++e) word |= uint64_t(unsigned(codes.of[e])) << 8 * e;
    if (is_word(to)) {
      *reinterpret_cast<uint64_t*>(to + at) = word;
    } else {
      for (int e = 0; e < count; ++e) to[at + e] = uint8_t(word >> 8 * e);
    }
  }

  ABN_DEVICE OctetMask load_sides(const uint8_t* from) const { return {from[side_at]}; }
  ABN_DEVICE void store_sides(uint8_t* to, OctetMask mask) const {
    to[side_at] = uint8_t(mask.bits & valid());
  }
  ABN_DEVICE Octet valid_or(const Octet& value, const Octet& otherwise) const {
    return Math<Octet>::select({valid()}, value, otherwise);
  }
};

// Planar: the warp's octets lie along one run. Interleaved: kAlong of them do, on each of several.
template <bool kPlanar>
struct WarpTile {
  using V = Octet;
  static constexpr int kColumns = 1;
  static constexpr int kAlong = kPlanar ? kWarp : 4;
  static constexpr int kWidth = kAlong * kOctet;
  static_assert(!kPlanar || kWidth == kBlockPositions);
  Patch patch;
  int64_t run_length, side_bytes;

  ABN_DEVICE int columns() const { return 1; }
  ABN_DEVICE int lane() const { return threadIdx.x % kWarp; }
  ABN_DEVICE int offset() const { return lane() % kAlong * kOctet; }
  ABN_DEVICE OctetPlace place(int64_t at, int64_t side_at) const {
    const int left = int(patch.length) - offset();
    return {at + offset(), side_at + offset() / kOctet,
            left < 0        ? 0
            : left < kOctet ? left
                            : kOctet};
  }

  ABN_DEVICE V get(const float* row, int) const {
    return kPlanar ? V(row[patch.channel]) : place(patch.channel, 0).load(row);
  }

  ABN_DEVICE void put(float* row, int, const V& value) const {
    if (kPlanar && lane() == 0) row[patch.channel] = value.of[0];
    if (!kPlanar && lane() < kAlong) place(patch.channel, 0).store(row, value);
  }

  // Every lane of the warp must call this, and gets the result.
  template <class Merge>
  ABN_DEVICE V across(V value, const Merge& merge) const {
    if constexpr (kPlanar) {
      const V own = value;
      value = V(own.of[0]);
#pragma unroll
      for (int e = 1; e < kOctet; ++e) value = merge(value, V(own.of[e]));
    }
#pragma unroll
    for (int partner = kWarp / 2; partner >= (kPlanar ? 1 : kAlong); partner /= 2) {
      V other;
#pragma unroll
      for (int e = 0; e < kOctet; ++e) {
        const bool same_channel = kPlanar && e > 0;
        other.of[e] =
            same_channel ? other.of[0] : __shfl_xor_sync(0xffffffffu, value.of[e], partner);
      }
      value = merge(value, other);
    }
    return value;
  }

  template <class Visit>
  ABN_DEVICE void sweep(const Visit& visit) const {
    if (offset() >= patch.length) return;
    for (int row = lane() / kAlong; row < (kPlanar ? 1 : patch.runs); row += kWarp / kAlong) {
      const int64_t run = patch.first_run + row;
      visit(0, place(run * run_length + patch.start, run * side_bytes + patch.start / kOctet));
    }
  }
};

template <int = 0>  // so that only the file which launches it compiles it
ABN_KERNEL(1)
coefficients_kernel(const Packing problem) {
  const int64_t c = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (c < problem.blocks.channels) fill_coefficients(problem, c);
}

template <class T, bool kPlanar, PackedPass kPass>
ABN_KERNEL(kPlanar ? 2 : 1)
packed_kernel(const Packing problem, const int64_t patches) {
  using Tile = WarpTile<kPlanar>;
  const int64_t index = int64_t(blockIdx.x) * (kThreads / kWarp) + threadIdx.x / kWarp;
  if (index >= patches) return;  // the whole warp leaves
  const Blocks& blocks = problem.blocks;
  const Tile tile{patch_at(blocks, Tile::kWidth, index), blocks.run_length(), blocks.side_bytes()};
  PackedPasses<T, Tile>(problem, tile).template run<kPass>();
}

template <DType kDType>
void PackedKernels<kDType>::run(const Packing& problem, cudaStream_t stream) {
  using T = Stored<kDType>;
  const int64_t patches = patch_count(problem.blocks, WarpTile<false>::kWidth);
  if (patches == 0) return;
  launch(coefficients_kernel<>, divide_up(problem.blocks.channels, kThreads), 0, stream, problem);
  with_pass(problem.pass, [&](auto pass) {
    constexpr PackedPass kPass = decltype(pass)::value;
    const auto kernel =
        problem.blocks.planar ? packed_kernel<T, true, kPass> : packed_kernel<T, false, kPass>;
    launch(kernel, divide_up(patches, kThreads / kWarp), 0, stream, problem, patches);
  });
}

}  // namespace abnkit::cuda
