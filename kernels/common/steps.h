// The per-channel steps that read or write a problem's tensors. `Arrays` is the backend's way to
// get and set a ChannelArray.
#pragma once

#include "channel.h"

namespace abnkit {

template <class Problem>
ABN_INLINE Channel channel_at(const Problem& problem, int64_t c) {
  return load_channel(problem.table, problem.layer.shape.channels, c);
}

// Whether forward has to read the batch before it can normalise it.
ABN_INLINE bool needs_survey(const Forward& problem) {
  const bool needs_moments = !problem.moments && (problem.layer.training || problem.invert);
  return problem.layer.shape.count() > 0 && (needs_moments || (problem.invert && problem.residual));
}

ABN_INLINE bool tracks(const Forward& problem) {
  return problem.layer.training && problem.running_mean.data;
}

// What forward normalises a channel by. Only eval reads the running statistics.
template <class Arrays>
ABN_INLINE Channel channel_for(const Forward& problem, int64_t c, const Moments& batch) {
  const bool training = problem.layer.training;
  return {training ? batch.mean : Arrays::get(problem.running_mean, c),
          training ? batch_inverse_std(batch, problem.eps)
                   : inverse_std(Arrays::get(problem.running_var, c), problem.eps),
          Arrays::get(problem.weight, c, 1), Arrays::get(problem.bias, c, 0)};
}

// Takes the batch into a channel's running statistics, after `batches` earlier ones. Returns false
// if they had to leave it out.
template <class Arrays>
ABN_INLINE bool track_batch(const Forward& problem, int64_t c, const Moments& batch,
                            const int64_t* batches) {
  if (!tracks(problem) || batch.count == 0) return true;
  Running running{Arrays::get(problem.running_mean, c), Arrays::get(problem.running_var, c)};
  const int64_t skips = problem.skipped ? problem.skipped[c] : 0;
  const double share = batch_share(problem.momentum, batches ? *batches - skips : 0);
  if (!update_running(running, batch, share, problem.running_var.dtype)) {
    if (problem.skipped) ++problem.skipped[c];
    return false;
  }
  Arrays::set(problem.running_mean, c, running.mean);
  Arrays::set(problem.running_var, c, running.var);
  return true;
}

// Writes a channel's column of the table, and returns track_batch.
template <class Arrays>
ABN_INLINE bool settle_statistics(const Forward& problem, int64_t c, const Moments& batch) {
  if (problem.rebuilds) return true;
  const Channel channel = channel_for<Arrays>(problem, c, batch);
  store_channel(problem.table, problem.layer.shape.channels, c, channel);
  return track_batch<Arrays>(problem, c, batch, problem.batches);
}

// Once, after settle_statistics has run for every channel.
ABN_INLINE void count_batch(const Forward& problem, double count, bool any_skipped) {
  if (!tracks(problem) || count == 0) return;
  if (problem.batches) ++*problem.batches;
  if (problem.skipped && any_skipped) ++problem.skipped[problem.layer.shape.channels];
}

// A layer that saved its input has, in effect, kept every channel.
ABN_INLINE int32_t slot_of(const Backward& problem, int64_t c) {
  return problem.slots ? problem.slots[c] : problem.packed.codes ? kNormalised : 0;
}

// An inverted channel has no use for its mean.
ABN_INLINE Channel channel_to_recover(const Backward& problem, int64_t c, int32_t slot) {
  const int64_t channels = problem.layer.shape.channels;
  const double* column = problem.table + c;
  return {slot < 0 ? 0 : column[0], column[channels], column[2 * channels], column[3 * channels]};
}

ABN_INLINE bool needs_sums(const Backward& problem) {
  const bool for_grad_x = problem.layer.training && problem.grad_x && !problem.sums;
  return for_grad_x || problem.sums_out || problem.grad_weight.data || problem.grad_bias.data;
}

ABN_INLINE bool needs_apply(const Backward& problem) {
  return problem.grad_x || problem.grad_residual;
}

template <class Arrays>
ABN_INLINE void store_gradients(const Backward& problem, int64_t c, const GradientSums& sums) {
  Arrays::set(problem.grad_weight, c, sums.weight);
  Arrays::set(problem.grad_bias, c, sums.bias);
  if (problem.sums_out) store_sums(problem.sums_out, problem.layer.shape.channels, c, sums);
}

// Writes a channel's parameter gradients from its sums of grad_y and of grad_y * centred.
template <class Arrays, class A>
ABN_INLINE GradientSums settle_gradients(const Backward& problem, int64_t c, double sum,
                                         double centred_sum) {
  const Normaliser normal = normaliser<A>(channel_at(problem, c), slot_of(problem, c));
  const GradientSums sums = gradient_sums(problem.layer.shape.count(), sum, centred_sum, normal);
  store_gradients<Arrays>(problem, c, sums);
  return sums;
}

}  // namespace abnkit
