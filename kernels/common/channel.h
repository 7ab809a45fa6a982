// The arithmetic done once a channel, all in float64: statistics, running statistics, the
// choice of channels to keep, and the coefficients that element.h uses.
#pragma once

#include "element.h"
#include "problem.h"

namespace abnkit {

struct Moments {
  double count, mean, m2;  // m2 is the sum of squared deviations from the mean
};

// From the sums of d and d^2, where d = x - centre.
ABN_INLINE Moments shifted_moments(double count, double centre, double sum, double squares) {
  if (count == 0) return {0, 0, 0};
  const double excess = sum / count;
  return {count, centre + excess, at_least(squares - sum * excess, 0.0)};
}

// A (3, channels) array holds count, mean and m2 as rows.
ABN_INLINE Moments load_moments(const double* rows, int64_t channels, int64_t c) {
  return {rows[c], rows[channels + c], rows[2 * channels + c]};
}

ABN_INLINE void store_moments(double* rows, int64_t channels, int64_t c, const Moments& moments) {
  rows[c] = moments.count;
  rows[channels + c] = moments.mean;
  rows[2 * channels + c] = moments.m2;
}

struct Channel {
  double mean, inv_std, weight, bias;
};

// A table holds those four as rows.
ABN_INLINE Channel load_channel(const double* table, int64_t channels, int64_t c) {
  return {table[c], table[channels + c], table[2 * channels + c], table[3 * channels + c]};
}

ABN_INLINE void store_channel(double* table, int64_t channels, int64_t c, const Channel& channel) {
  table[c] = channel.mean;
  table[channels + c] = channel.inv_std;
  table[2 * channels + c] = channel.weight;
  table[3 * channels + c] = channel.bias;
}

ABN_INLINE double inverse_std(double variance, double eps) { return 1 / std::sqrt(variance + eps); }

ABN_INLINE double batch_inverse_std(const Moments& batch, double eps) {
  if (batch.count == 0) return 0;
  // An overflowed variance would give 0 here, and with it a finite, wrong output.
  return is_finite(batch.m2) ? inverse_std(batch.m2 / batch.count, eps) : double(NAN);
}

struct Running {
  double mean, var;
};

// The weight of this batch in the running statistics. `seen` counts the earlier batches that the
// channel took in.
ABN_INLINE double batch_share(double momentum, int64_t seen) {
  return momentum >= 0 ? momentum : 1 / double((seen > 0 ? seen : 0) + 1);
}

// Returns false, and leaves `running` alone, if the batch is not finite in the buffers' dtype.
ABN_INLINE bool update_running(Running& running, const Moments& batch, double share, DType dtype) {
  const double largest = dtype == DType::Float64 ? DBL_MAX : double(FLT_MAX);
  const double unbiased = batch.m2 / (batch.count - 1);
  if (!(std::fabs(batch.mean) <= largest && unbiased <= largest)) return false;
  running.mean = (1 - share) * running.mean + share * batch.mean;
  running.var = (1 - share) * running.var + share * unbiased;
  return true;
}

// What decides whether a channel can be inverted. Both squares are means over the channel.
struct Spread {
  Moments input;
  double residual_square;
  double saturation_square;  // of Elu::saturation; 0 for other activations
};

// With fewer values than this, most of grad_x cancels, and what remains is rounding.
constexpr double kFewestToInvert = 8;

ABN_INLINE double smallest_normal(DType dtype) {
  return dtype == DType::Float16 ? 0x1p-14 : dtype == DType::Float64 ? 0x1p-1022 : 0x1p-126;
}

// A gain of up to this many times the limit still meets the tolerances of docs/method.md.
constexpr double kGainMargin = 1.4;

// By how much inverting magnifies the output's rounding error, relative to the normalised input.
// docs/method.md derives it. NaN for a non-finite batch, whose gradients are lost either way.
ABN_INLINE double inversion_gain(const Layer& layer, const Channel& channel, const Spread& spread) {
  if (layer.training && spread.input.count < kFewestToInvert) return double(INFINITY);
  const double distance = spread.input.mean - channel.mean;
  const double deviation = std::sqrt(spread.input.m2 / spread.input.count + distance * distance);
  const double signal = std::fabs(channel.weight) * channel.inv_std * deviation;
  const double added = std::fabs(channel.bias) + std::sqrt(spread.residual_square);
  const double underflow = smallest_normal(layer.dtype) / at_most(layer.param, 1.0);
  const double noise = std::sqrt(signal * signal + added * added + spread.saturation_square);
  return (noise + underflow) / signal;
}

// Whether the normalised input is 0 throughout, and the output still gives the activation's slope.
ABN_INLINE bool is_constant(const Channel& channel, const Spread& spread, double keep_limit) {
  return spread.input.m2 == 0 && spread.input.mean == channel.mean &&
         spread.saturation_square <= keep_limit * keep_limit;
}

template <class A>
ABN_INLINE Coefficients<A> forward_coefficients(const Channel& channel) {
  const A centre = A(channel.mean);
  const double scale = channel.weight * channel.inv_std;
  return {centre, A(scale), A(channel.bias - (channel.mean - centre) * scale), 0, 0, 1, 0};
}

// The normalised input is gain * centred + level, where `centred` comes from element.h.
struct Normaliser {
  double gain, level;
};

template <class A>
ABN_INLINE Normaliser normaliser(const Channel& channel, int32_t slot) {
  if (slot == kConstant) return {0, 0};
  if (slot == kNormalised) return {1, 0};
  if (slot < 0) return {1 / channel.weight, 0};
  return {channel.inv_std, (A(channel.mean) - channel.mean) * channel.inv_std};
}

template <class A>
ABN_INLINE Coefficients<A> recovery_coefficients(const Channel& channel, int32_t slot) {
  if (slot >= 0) return forward_coefficients<A>(channel);
  if (slot == kNormalised) {  // nothing is taken off, so `centre` is free to hold the weight
    return {A(channel.weight), A(channel.weight * channel.inv_std), A(channel.bias), 0, 0, 0, 0};
  }
  return {A(channel.bias), A(channel.weight * channel.inv_std), 0, 0, 0, 0, 0};
}

// The sums of grad_y and of grad_y times the normalised input.
struct GradientSums {
  double count, bias, weight;
};

ABN_INLINE GradientSums gradient_sums(double count, double sum, double centred_sum,
                                      const Normaliser& normal) {
  if (count == 0) return {0, 0, 0};
  return {count, sum, normal.gain * centred_sum + normal.level * sum};
}

// A (3, channels) array holds count, bias and weight as rows.
ABN_INLINE GradientSums load_sums(const double* rows, int64_t channels, int64_t c) {
  return {rows[c], rows[channels + c], rows[2 * channels + c]};
}

ABN_INLINE void store_sums(double* rows, int64_t channels, int64_t c, const GradientSums& sums) {
  rows[c] = sums.count;
  rows[channels + c] = sums.bias;
  rows[2 * channels + c] = sums.weight;
}

// grad_x = scale * (grad_y - mean(grad_y) - normalised * mean(grad_y * normalised))
template <class A>
ABN_INLINE Coefficients<A> gradient_coefficients(const Channel& channel, int32_t slot,
                                                 const GradientSums& sums) {
  const Normaliser normal = normaliser<A>(channel, slot);
  const double factor = -channel.weight * channel.inv_std / sums.count;
  Coefficients<A> coefficients = recovery_coefficients<A>(channel, slot);
  coefficients.tilt = A(factor * sums.weight * normal.gain);
  coefficients.offset = A(factor * (sums.bias + sums.weight * normal.level));
  return coefficients;
}

}  // namespace abnkit
