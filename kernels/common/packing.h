// What a backend is asked to do with an input that is kept in 8 bits. abnkit/ops/packing.py
// describes the format, and packed_passes.h has the work.
#pragma once

#include "steps.h"

namespace abnkit {

constexpr int64_t kBlockPositions = 256;

// A tensor as (images, channels, positions), cut into blocks of positions within an image.
struct Blocks {
  int64_t images, channels, positions;
  bool planar;

  ABN_INLINE int64_t per_image() const {
    return (positions + kBlockPositions - 1) / kBlockPositions;
  }
  ABN_INLINE int64_t count() const { return images * per_image(); }
  // A run is contiguous: one channel of an image if planar, else the channels of one position.
  ABN_INLINE int64_t runs() const { return images * (planar ? channels : positions); }
  ABN_INLINE int64_t run_length() const { return planar ? positions : channels; }
  ABN_INLINE int64_t side_bytes() const { return (run_length() + 7) / 8; }
};

// Some neighbouring channels of one block: `runs` runs, from `start` to `start + length` of each.
struct Patch {
  int64_t block, channel;
  int64_t first_run, runs, start, length;
};

// Planar patches have one channel, and interleaved ones up to `width`. They are in memory order.
ABN_INLINE int64_t patch_count(const Blocks& blocks, int64_t width) {
  return blocks.count() * (blocks.planar ? blocks.channels : (blocks.channels + width - 1) / width);
}

ABN_INLINE Patch patch_at(const Blocks& blocks, int64_t width, int64_t index) {
  const int64_t per_image = blocks.per_image();
  const auto clipped = [](int64_t size, int64_t most) { return size < most ? size : most; };
  if (blocks.planar) {
    const int64_t run = index / per_image, part = index % per_image, start = part * kBlockPositions;
    return {run / blocks.channels * per_image + part,          run % blocks.channels, run, 1, start,
            clipped(blocks.positions - start, kBlockPositions)};
  }
  const int64_t across = (blocks.channels + width - 1) / width;
  const int64_t block = index / across, channel = index % across * width;
  const int64_t position = block % per_image * kBlockPositions;
  return {block,
          channel,
          block / per_image * blocks.positions + position,
          clipped(blocks.positions - position, kBlockPositions),
          channel,
          clipped(blocks.channels - channel, width)};
}

enum class PackedPass { Pack, Unpack, Sums, Apply };

// The rows of `coefficients`: the fields of Coefficients. For Sums the last two are the
// Normaliser's.
enum CoefficientRow { kCentre, kScale, kShift, kTilt, kOffset, kCoefficientRows };

// Only Pack writes codes, sides and ranges. A pointer is null where the pass has no use for it.
struct Packing {
  PackedPass pass;
  Layer layer;
  Blocks blocks;
  const double* table;
  const double* sums;
  const void* x;
  const void* residual;
  const void* grad;
  void* out;  // the output, or grad_x
  void* grad_residual;
  uint8_t* codes;
  uint8_t* sides;       // (runs, side_bytes); null for an activation with no kink
  float* ranges;        // (blocks, 2, channels): low and step, of x - centre
  float* partials;      // (blocks, 2, channels): the sums of grad_y and of grad_y * normalised
  float* coefficients;  // (kCoefficientRows, channels), scratch
};

ABN_INLINE bool has_kink(Activation kind) {
  return kind == Activation::LeakyRelu || kind == Activation::Elu || kind == Activation::Relu ||
         kind == Activation::Relu6 || kind == Activation::Hardswish;
}

// Before the pass, once for each channel.
ABN_INLINE void fill_coefficients(const Packing& problem, int64_t c) {
  const int64_t channels = problem.blocks.channels;
  const Channel channel = channel_at(problem, c);
  Coefficients<float> values = forward_coefficients<float>(channel);
  if (problem.sums) {
    values = gradient_coefficients<float>(channel, 0, load_sums(problem.sums, channels, c));
  } else if (problem.pass == PackedPass::Sums) {
    const Normaliser normal = normaliser<float>(channel, 0);
    values.tilt = float(normal.gain);
    values.offset = float(normal.level);
  }
  problem.coefficients[kCentre * channels + c] = values.centre;
  problem.coefficients[kScale * channels + c] = values.scale;
  problem.coefficients[kShift * channels + c] = values.shift;
  problem.coefficients[kTilt * channels + c] = values.tilt;
  problem.coefficients[kOffset * channels + c] = values.offset;
}

}  // namespace abnkit
