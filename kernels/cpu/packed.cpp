// The tiles of common/packed_passes.h for a CPU. One thread takes a whole patch.
#include "../common/packed_passes.h"
#include "backend.h"
#include "bytes.h"
#include "channel_array.h"
#include "threads.h"

namespace abnkit::cpu {
namespace {

// One vector of a run. A whole one has a constant count, so its checks fold away.
template <bool kWhole>
struct Place {
  int64_t at, side_at;
  int left;

  ABN_INLINE int count() const { return kWhole ? kFloats : left; }

  template <class T>
  ABN_INLINE Floats load(const T* from) const {
    if constexpr (kWhole) {
      return load_wide(from + at);
    } else {
      return at::vec::convert<float>(at::vec::Vectorized<T>::loadu(from + at, left));
    }
  }
  template <class T>
  ABN_INLINE void store(T* to, Floats value) const {
    if (kWhole) return store_narrow(to + at, value);
    at::vec::convert<T>(value).store(to + at, left);
  }
  ABN_INLINE Floats load_codes(const uint8_t* from) const { return load_bytes(from + at, count()); }
  ABN_INLINE void store_codes(uint8_t* to, Floats codes) const {
    store_bytes(to + at, codes, count());
  }
  ABN_INLINE Floats load_sides(const uint8_t* from) const {
    return mask_of(load_bits(from, side_at, count()));
  }
  ABN_INLINE void store_sides(uint8_t* to, Floats mask) const {
    store_bits(to, side_at, bits_of(mask), count());
  }
  ABN_INLINE Floats valid_or(Floats value, Floats otherwise) const {
    return kWhole ? value : Floats::blendv(otherwise, value, mask_of((1u << left) - 1));
  }
};

// Planar: the lanes are positions of one channel. Interleaved: they are channels.
template <bool kPlanar>
struct Tile {
  using V = Floats;
  static constexpr int kWidth = 512;
  static constexpr int kColumns = kPlanar ? 1 : kWidth / kFloats;
  Patch patch;
  int64_t run_length, side_bits;

  ABN_INLINE int columns() const { return kPlanar ? 1 : (patch.length + kFloats - 1) / kFloats; }
  ABN_INLINE int lanes_of(int j) const {
    return std::min<int64_t>(kFloats, patch.length - j * kFloats);
  }

  ABN_INLINE V get(const float* row, int j) const {
    if (kPlanar) return V(row[patch.channel]);
    return V::loadu(row + patch.channel + j * kFloats, lanes_of(j));
  }

  ABN_INLINE void put(float* row, int j, V value) const {
    value.store(row + patch.channel + j * kFloats, kPlanar ? 1 : lanes_of(j));
  }

  template <class Merge>
  ABN_INLINE V across(V value, const Merge& merge) const {
    return kPlanar ? V(at::vec::vec_reduce_all<float>(merge, value)) : value;
  }

  template <class Visit>
  ABN_INLINE void sweep(const Visit& visit) const {
    const int whole = patch.length / kFloats, left = patch.length % kFloats;
    for (int64_t row = 0; row < (kPlanar ? 1 : patch.runs); ++row) {
      const int64_t run = patch.first_run + row;
      int64_t at = run * run_length + patch.start, side_at = run * side_bits + patch.start;
      for (int j = 0; j < whole; ++j, at += kFloats, side_at += kFloats) {
        visit(kPlanar ? 0 : j, Place<true>{at, side_at, 0});
      }
      if (left) visit(kPlanar ? 0 : whole, Place<false>{at, side_at, left});
    }
  }
};

// `problem` is a copy, so the compiler knows that no store of a byte changes it.
template <class T, bool kPlanar, PackedPass kPass>
__attribute__((flatten)) void run_patches(const Packing problem, Range patches) {
  using Own = Tile<kPlanar>;
  const Blocks blocks{problem.blocks.images, problem.blocks.channels, problem.blocks.positions,
                      kPlanar};
  for (int64_t index = patches.begin; index < patches.end; ++index) {
    const Own tile{patch_at(blocks, Own::kWidth, index), blocks.run_length(),
                   8 * blocks.side_bytes()};
    PackedPasses<T, Own>(problem, tile).template run<kPass>();
  }
}

}  // namespace

void run_packed(const Packing& problem) {
  for (int64_t c = 0; c < problem.blocks.channels; ++c) fill_coefficients(problem, c);
  const int64_t patches = patch_count(problem.blocks, Tile<false>::kWidth);
  const int64_t tasks = tasks_for(problem.layer.shape.numel());
  with_dtype(problem.layer.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (!std::is_same_v<T, double>) {
      with_pass(problem.pass, [&](auto pass) {
        constexpr PackedPass kPass = decltype(pass)::value;
        const auto run =
            problem.blocks.planar ? run_patches<T, true, kPass> : run_patches<T, false, kPass>;
        run_tasks(tasks, [&](int64_t task) { run(problem, share_of(patches, task, tasks)); });
      });
    }
  });
}

}  // namespace abnkit::cpu
