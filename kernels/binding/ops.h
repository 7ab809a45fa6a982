// The ops of abnkit/ops/schemas.py over any backend: they check, allocate and describe, and
// `Backend` computes. It provides:
//   Guard                        makes a tensor's device the current one
//   empty_like(x, dtype)         a full-size result
//   moments(x, shape, out)
//   forward(problem, x, capacity)  returns the kept tensor
//   backward(problem, saved)
#pragma once

#include <torch/library.h>

#include <array>
#include <tuple>

#include "packed_ops.h"
#include "tensors.h"

namespace abnkit::binding {

template <class Backend>
struct Ops {
  using Guard = typename Backend::Guard;

  static Tensor moments(const Tensor& x) {
    const Guard guard(x.device());
    const Shape shape = shape_of(x);
    Tensor result = x.new_empty({3, shape.channels}, at::kDouble);
    Backend::moments(x, shape, result.data_ptr<double>());
    return result;
  }

  static std::tuple<Tensor, Tensor, Tensor> forward(
      const Tensor& x, const MaybeTensor& residual, const MaybeTensor& weight,
      const MaybeTensor& bias, const MaybeTensor& moments, const MaybeTensor& maybe_out,
      const MaybeTensor& running_mean, const MaybeTensor& running_var, const MaybeTensor& batches,
      const MaybeTensor& skipped, bool training, std::optional<double> momentum, double eps,
      int64_t activation, double param, std::optional<double> keep_limit,
      std::optional<int64_t> capacity) {
    const Guard guard(x.device());
    const bool invert = keep_limit.has_value();
    const Layer layer = describe_layer(x, x.scalar_type(), training, activation, param, invert);
    const int64_t channels = layer.shape.channels;
    const Tensor out = maybe_out.value_or(Tensor());
    if (out.defined()) check_matches(out, x, "out");
    TORCH_CHECK(out.defined() ? laid_out_like(out, x) : !invert,
                "abnkit: out must have the input's dtype and layout");
    TORCH_CHECK(present(running_mean) == present(running_var) && (training || present(running_var)),
                "abnkit: running_mean and running_var go together, and eval needs them");
    TORCH_CHECK(capacity.value_or(0) >= 0 && capacity.value_or(0) <= channels,
                "abnkit: capacity must lie between 0 and the number of channels");

    Tensor table = x.new_empty({kTableRows, channels}, at::kDouble);
    Tensor slots = x.new_empty({channels}, at::kInt);
    const Tensor addend =
        conformed(residual, x, out.defined() && !out.is_alias_of(x) ? out : Tensor(), "residual");
    const Forward problem{layer,
                          x.const_data_ptr(),
                          const_data_of(addend),
                          data_of(out),
                          channel_array(weight, x, "weight"),
                          channel_array(bias, x, "bias"),
                          channel_array(running_mean, x, "running_mean"),
                          channel_array(running_var, x, "running_var"),
                          flat<int64_t>(batches, 1, x, "batches"),
                          flat<int64_t>(skipped, channels + 1, x, "skipped"),
                          flat<double>(moments, 3 * channels, x, "moments"),
                          momentum.value_or(-1),
                          eps,
                          invert,
                          keep_limit.value_or(0),
                          table.data_ptr<double>(),
                          slots.data_ptr<int32_t>(),
                          false};
    return {table, Backend::forward(problem, x, capacity), slots};
  }

  static Tensor rebuild(const Tensor& x, const MaybeTensor& residual, const Tensor& table,
                        int64_t activation, double param) {
    const Guard guard(x.device());
    Forward problem{};
    problem.layer = describe_layer(x, x.scalar_type(), false, activation, param, false);
    const Tensor out = empty_like(x), slots = x.new_empty({x.size(1)}, at::kInt);
    const Tensor addend = conformed(residual, x, out, "residual");
    problem.x = x.const_data_ptr();
    problem.residual = const_data_of(addend);
    problem.out = out.data_ptr();
    problem.table = table_of(table, x);
    problem.slots = slots.data_ptr<int32_t>();
    problem.rebuilds = true;
    Backend::forward(problem, x, std::nullopt);
    return out;
  }

  static Tensor backward_sums(const Tensor& grad, const Tensor& saved, const MaybeTensor& residual,
                              const Tensor& table, const MaybeTensor& kept,
                              const MaybeTensor& slots, int64_t activation, double param) {
    const Guard guard(saved.device());
    Backward problem = describe_backward(saved, table, kept, slots, true, activation, param);
    const Tensor grad_in = conformed(grad, saved, {}, "grad");
    const Tensor addend = conformed(residual, saved, {}, "residual");
    Tensor sums = saved.new_empty({3, saved.size(1)}, at::kDouble);
    problem.grad = const_data_of(grad_in);
    problem.residual = const_data_of(addend);
    problem.sums_out = sums.data_ptr<double>();
    Backend::backward(problem, saved);
    return sums;
  }

  static std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> backward(
      const Tensor& grad, const Tensor& saved, const MaybeTensor& residual, const Tensor& table,
      const MaybeTensor& kept, const MaybeTensor& slots, int64_t activation, double param,
      const MaybeTensor& sums, bool training, std::array<bool, 2> wanted,
      std::optional<at::ScalarType> weight_dtype, std::optional<at::ScalarType> bias_dtype) {
    const Guard guard(saved.device());
    Backward problem = describe_backward(saved, table, kept, slots, training, activation, param);
    const auto per_channel = [&](std::optional<at::ScalarType> dtype) {
      return dtype ? saved.new_empty({saved.size(1)}, *dtype) : Tensor();
    };
    const Tensor grad_x = wanted[0] ? empty_like(saved) : Tensor();
    const Tensor grad_residual = wanted[1] && present(residual) ? empty_like(saved) : Tensor();
    const Tensor grad_weight = per_channel(weight_dtype), grad_bias = per_channel(bias_dtype);

    // An operand in another layout is staged in a gradient that is about to be written anyway.
    const Tensor grad_in = conformed(grad, saved, wanted[0] ? grad_x : grad_residual, "grad");
    const Tensor addend = conformed(
        residual, saved, grad_in.is_same(grad_residual) ? Tensor() : grad_residual, "residual");
    problem.grad = const_data_of(grad_in);
    problem.residual = const_data_of(addend);
    problem.sums = flat<double>(sums, 3 * saved.size(1), saved, "sums");
    problem.grad_x = data_of(grad_x);
    problem.grad_residual = data_of(grad_residual);
    problem.grad_weight = channel_array(grad_weight, saved, "grad_weight");
    problem.grad_bias = channel_array(grad_bias, saved, "grad_bias");
    Backend::backward(problem, saved);
    return {maybe(grad_x), maybe(grad_residual), maybe(grad_weight), maybe(grad_bias)};
  }

  static void register_in(torch::Library& library) {
    library.impl("moments", TORCH_FN(moments));
    library.impl("forward", TORCH_FN(forward));
    library.impl("backward_sums", TORCH_FN(backward_sums));
    library.impl("backward", TORCH_FN(backward));
    library.impl("rebuild", TORCH_FN(rebuild));
    PackedOps<Backend>::register_in(library);
  }

 private:
  static Tensor empty_like(const Tensor& x) { return Backend::empty_like(x, x.scalar_type()); }

  // `tensor` in the dtype and layout of `like`: itself if it can be, else a copy in `buffer`.
  static Tensor conformed(const MaybeTensor& tensor, const Tensor& like, const Tensor& buffer,
                          const char* name) {
    if (!present(tensor)) return {};
    check_matches(*tensor, like, name);
    if (laid_out_like(*tensor, like)) return *tensor;
    return (buffer.defined() ? buffer : empty_like(like)).copy_(*tensor);
  }

  static Backward describe_backward(const Tensor& saved, const Tensor& table,
                                    const MaybeTensor& kept, const MaybeTensor& slots,
                                    bool training, int64_t activation, double param) {
    TORCH_CHECK(present(kept) == present(slots), "abnkit: kept and slots go together");
    Backward problem{};
    problem.layer =
        describe_layer(saved, saved.scalar_type(), training, activation, param, present(kept));
    const Shape shape = problem.layer.shape;
    problem.saved = saved.const_data_ptr();
    problem.table = table_of(table, saved);
    problem.slots = flat<int32_t>(slots, shape.channels, saved, "slots");
    if (!present(kept)) return problem;
    TORCH_CHECK(kept->dim() == 3 && kept->size(0) == shape.outer && kept->size(2) == shape.inner &&
                    kept->is_contiguous() && kept->options().type_equal(saved.options()) &&
                    kept->device() == saved.device(),
                "abnkit: kept does not belong to this saved output");
    check_allocated(*kept, "kept");
    problem.kept = kept->const_data_ptr();
    problem.kept_channels = kept->size(1);
    return problem;
  }
};

}  // namespace abnkit::binding

// One more macro, so that a namespace given by -D is expanded before torch pastes it.
#define ABN_REGISTER(name, key, Backend) \
  TORCH_LIBRARY_IMPL(name, key, library) { abnkit::binding::Ops<Backend>::register_in(library); }
