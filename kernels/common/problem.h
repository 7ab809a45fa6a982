// What a backend is asked to do, as raw pointers. The schemas in abnkit/ops/schemas.py say what
// each tensor holds.
#pragma once

#include <cstdint>

#include "activations.h"

namespace abnkit {

enum class DType { Float64, Float32, Float16, BFloat16 };

// Planar tensors are (outer, channels, inner). Interleaved ones have inner == 1.
struct Shape {
  int64_t outer, channels, inner;

  ABN_INLINE int64_t count() const { return outer * inner; }
  ABN_INLINE int64_t numel() const { return count() * channels; }
};

// One value a channel, in a dtype of its own. `data` is null where the tensor is absent.
struct ChannelArray {
  void* data;
  int64_t stride;
  DType dtype;
};

// A channel's slot is its place among the kept channels, or one of these.
constexpr int32_t kInverted = -1;
constexpr int32_t kOverCapacity = -2;  // got no slot, and its inverse is outside the tolerance
constexpr int32_t kConstant = -3;      // needs no slot, since its normalised input is 0
constexpr int32_t kNotFinite = -4;     // inverted, since the batch is not finite
constexpr int32_t kNormalised = -5;    // never stored: backward starts from the input's codes
constexpr int32_t kMarginal = -6;      // got no slot, but its inverse is within the tolerance

// Forward writes each channel's mean, inv_std, weight and bias to a table. Later passes read only
// that, since the parameters may have been changed or freed by then.
constexpr int64_t kTableRows = 4;

// The part that forward and backward share.
struct Layer {
  Shape shape;
  DType dtype;
  bool training;
  Activation activation;
  double param;  // 1 for the identity
};

// What forward leaves for backward in place of the residual (sides), or of the input (codes and
// scales). All null unless the layer packs.
struct Packed {
  uint8_t* sides;   // a byte for each octet of values, in memory order
  uint8_t* codes;   // laid out as the input
  uint8_t* scales;  // a byte for each octet

  ABN_INLINE bool any() const { return sides || codes; }
};

struct Forward {
  Layer layer;
  const void* x;
  const void* residual;
  void* out;  // may be x; null for the statistics alone
  ChannelArray weight, bias;
  ChannelArray running_mean, running_var;
  int64_t* batches;       // num_batches_tracked
  int64_t* skipped;       // (channels + 1): batches left out by each channel, then by any
  const double* moments;  // (3, channels), given when the batch is spread over ranks
  double momentum;        // negative for the cumulative average
  double eps;
  bool invert;
  double keep_limit;
  double* table;   // (kTableRows, channels)
  int32_t* slots;  // (channels): see kInverted
  bool rebuilds;   // `table` is an earlier forward's, and only read
  Packed packed;   // written; or, with no `x`, read
};

struct Backward {
  Layer layer;
  const void* grad;      // may be grad_x or grad_residual
  const void* saved;     // the output if `slots` is given, else the input
  const void* residual;  // may be grad_residual
  const void* kept;      // (outer, kept_channels, inner)
  int64_t kept_channels;
  const int32_t* slots;
  const double* table;
  const double* sums;  // (3, channels), given when the batch is spread over ranks
  double* sums_out;
  void* grad_x;
  void* grad_residual;
  ChannelArray grad_weight, grad_bias;
  Packed packed;  // with codes, there is no `saved`
};

}  // namespace abnkit
