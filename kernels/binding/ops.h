// The ops of abnkit/ops/schemas.py over any backend: they check, allocate and describe, and
// `Backend` computes. It provides:
//   Guard                        makes a tensor's device the current one
//   empty_like(x, dtype)         a full-size result
//   moments(x, shape, out)
//   statistics(problem, x)       the part of forward that makes the table
//   forward(problem, x, capacity)  returns the kept tensor
//   backward(problem, saved)
//   packed(problem, like)        either of those two, if the problem has a packed form
#pragma once

#include <torch/library.h>

#include <array>
#include <tuple>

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
      const MaybeTensor& bias, const MaybeTensor& moments, const Tensor& out,
      const MaybeTensor& running_mean, const MaybeTensor& running_var, const MaybeTensor& batches,
      const MaybeTensor& skipped, bool training, std::optional<double> momentum, double eps,
      int64_t activation, double param, std::optional<double> keep_limit,
      std::optional<int64_t> capacity, int64_t bits) {
    const Guard guard(x.device());
    const bool invert = keep_limit.has_value();
    const Layer layer = describe_layer(x, x.scalar_type(), training, activation, param, invert);
    const int64_t channels = layer.shape.channels;
    check_output(out, x);
    TORCH_CHECK(capacity.value_or(0) >= 0 && capacity.value_or(0) <= channels,
                "abnkit: capacity must lie between 0 and the number of channels");

    Tensor table = x.new_empty({kTableRows, channels}, at::kDouble);
    Tensor slots = x.new_empty({channels}, at::kInt);
    Forward problem = describe_forward(layer, x, weight, bias, moments, running_mean, running_var,
                                       batches, skipped, momentum, eps, table, slots);
    const Tensor addend =
        conformed<Backend>(residual, x, out.is_alias_of(x) ? Tensor() : out, "residual");
    problem.residual = const_data_of(addend);
    problem.out = data_of(out);
    problem.invert = invert;
    problem.keep_limit = keep_limit.value_or(0);
    if (bits == 0) return {table, Backend::forward(problem, x, capacity), slots};

    TORCH_CHECK(!invert, "abnkit: this call cannot be packed");
    const auto [bytes, codes] = run_packing(problem, x, out, bits);
    return {table, bytes, bits == 8 ? codes : slots};
  }

  static Tensor statistics(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias,
                           const MaybeTensor& moments, const MaybeTensor& running_mean,
                           const MaybeTensor& running_var, const MaybeTensor& batches,
                           const MaybeTensor& skipped, bool training,
                           std::optional<double> momentum, double eps) {
    const Guard guard(x.device());
    const Layer layer = describe_layer(x, x.scalar_type(), training, 0, 1, false);
    Tensor table = x.new_empty({kTableRows, x.size(1)}, at::kDouble);
    const Tensor slots = x.new_empty({x.size(1)}, at::kInt);
    Backend::statistics(describe_forward(layer, x, weight, bias, moments, running_mean, running_var,
                                         batches, skipped, momentum, eps, table, slots),
                        x);
    return table;
  }

  static std::tuple<MaybeTensor, MaybeTensor> write(const Tensor& x, const MaybeTensor& residual,
                                                    const Tensor& table, int64_t activation,
                                                    double param, const Tensor& out, int64_t bits) {
    const Guard guard(x.device());
    check_output(out, x);
    Forward problem{};
    problem.layer = describe_layer(x, x.scalar_type(), false, activation, param, false);
    const Tensor slots = x.new_empty({x.size(1)}, at::kInt);
    const Tensor addend = conformed<Backend>(residual, x, out, "residual");
    problem.x = x.const_data_ptr();
    problem.residual = const_data_of(addend);
    problem.out = out.data_ptr();
    problem.table = table_of(table, x);
    problem.slots = slots.data_ptr<int32_t>();
    problem.rebuilds = true;
    if (bits == 0) {
      Backend::forward(problem, x, std::nullopt);
      return {};
    }
    const auto [bytes, codes] = run_packing(problem, x, out, bits);
    return {bytes, maybe(codes)};
  }

  static Tensor rebuild(const Tensor& x, const MaybeTensor& residual, const Tensor& table,
                        int64_t activation, double param) {
    const Guard guard(x.device());
    const Tensor out = Backend::empty_like(x, x.scalar_type());
    write(x, residual, table, activation, param, out, 0);
    return out;
  }

  static std::tuple<Tensor, Tensor, Tensor> pack(const Tensor& x, const MaybeTensor& residual,
                                                 const Tensor& table, int64_t activation,
                                                 double param) {
    const Guard guard(x.device());
    const Tensor out = Backend::empty_like(x, x.scalar_type());
    const auto [scales, codes] = write(x, residual, table, activation, param, out, 8);
    return {out, *codes, *scales};
  }

  static Tensor unpack(const Tensor& codes, const MaybeTensor& residual, const Tensor& table,
                       const Tensor& scales, int64_t activation, double param,
                       at::ScalarType dtype) {
    const Guard guard(codes.device());
    Forward problem{};
    problem.layer = describe_layer(codes, dtype, false, activation, param, false);
    problem.packed = packed_form(scales, codes, codes, problem.layer);
    const Tensor out = Backend::empty_like(codes, dtype);
    const Tensor addend = conformed<Backend>(residual, out, out, "residual");
    problem.residual = const_data_of(addend);
    problem.out = out.data_ptr();
    problem.table = table_of(table, codes);
    problem.rebuilds = true;
    Backend::packed(problem, codes);
    return out;
  }

  static Tensor backward_sums(const Tensor& grad, const Tensor& saved, const MaybeTensor& residual,
                              const Tensor& table, const MaybeTensor& kept,
                              const MaybeTensor& slots, int64_t activation, double param) {
    const Guard guard(saved.device());
    const at::ScalarType dtype = layer_dtype(saved, grad);
    Backward problem = describe_backward(saved, dtype, table, kept, slots, true, activation, param);
    const Tensor grad_in = conformed<Backend>(grad, saved, dtype, {}, "grad");
    const Tensor addend = conformed<Backend>(residual, saved, dtype, {}, "residual");
    Tensor sums = saved.new_empty({3, saved.size(1)}, at::kDouble);
    problem.grad = const_data_of(grad_in);
    problem.residual = const_data_of(addend);
    problem.sums_out = sums.data_ptr<double>();
    run(problem, saved);
    return sums;
  }

  static std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> backward(
      const Tensor& grad, const Tensor& saved, const MaybeTensor& residual, const Tensor& table,
      const MaybeTensor& kept, const MaybeTensor& slots, int64_t activation, double param,
      const MaybeTensor& sums, bool training, std::array<bool, 2> wanted,
      std::optional<at::ScalarType> weight_dtype, std::optional<at::ScalarType> bias_dtype) {
    const Guard guard(saved.device());
    const at::ScalarType dtype = layer_dtype(saved, grad);
    Backward problem =
        describe_backward(saved, dtype, table, kept, slots, training, activation, param);
    const auto per_channel = [&](std::optional<at::ScalarType> own) {
      return own ? saved.new_empty({saved.size(1)}, *own) : Tensor();
    };
    const auto full_size = [&](bool is_wanted) {
      return is_wanted ? Backend::empty_like(saved, dtype) : Tensor();
    };
    const Tensor grad_x = full_size(wanted[0]);
    const Tensor grad_residual =
        full_size(wanted[1] && (present(residual) || problem.packed.any()));
    const Tensor grad_weight = per_channel(weight_dtype), grad_bias = per_channel(bias_dtype);

    // An operand in another layout is staged in a gradient that is about to be written anyway.
    const Tensor grad_in =
        conformed<Backend>(grad, saved, dtype, wanted[0] ? grad_x : grad_residual, "grad");
    const Tensor spare = grad_in.is_same(grad_residual) ? Tensor() : grad_residual;
    const Tensor addend = conformed<Backend>(residual, saved, dtype, spare, "residual");
    problem.grad = const_data_of(grad_in);
    problem.residual = const_data_of(addend);
    problem.sums = flat<double>(sums, 3 * saved.size(1), saved, "sums");
    problem.grad_x = data_of(grad_x);
    problem.grad_residual = data_of(grad_residual);
    problem.grad_weight = channel_array(grad_weight, saved, "grad_weight", true);
    problem.grad_bias = channel_array(grad_bias, saved, "grad_bias", true);
    run(problem, saved);
    return {maybe(grad_x), maybe(grad_residual), maybe(grad_weight), maybe(grad_bias)};
  }

  static void register_in(torch::Library& library) {
    library.impl("moments", TORCH_FN(moments));
    library.impl("forward", TORCH_FN(forward));
    library.impl("statistics", TORCH_FN(statistics));
    library.impl("write", TORCH_FN(write));
    library.impl("backward_sums", TORCH_FN(backward_sums));
    library.impl("backward", TORCH_FN(backward));
    library.impl("rebuild", TORCH_FN(rebuild));
    library.impl("pack", TORCH_FN(pack));
    library.impl("unpack", TORCH_FN(unpack));
  }

 private:
  static Forward describe_forward(const Layer& layer, const Tensor& x, const MaybeTensor& weight,
                                  const MaybeTensor& bias, const MaybeTensor& moments,
                                  const MaybeTensor& running_mean, const MaybeTensor& running_var,
                                  const MaybeTensor& batches, const MaybeTensor& skipped,
                                  std::optional<double> momentum, double eps, const Tensor& table,
                                  const Tensor& slots) {
    TORCH_CHECK(
        present(running_mean) == present(running_var) && (layer.training || present(running_var)),
        "abnkit: running_mean and running_var go together, and eval needs them");
    const int64_t channels = layer.shape.channels;
    Forward problem{};
    problem.layer = layer;
    problem.x = x.const_data_ptr();
    problem.weight = channel_array(weight, x, "weight");
    problem.bias = channel_array(bias, x, "bias");
    problem.running_mean = channel_array(running_mean, x, "running_mean", layer.training);
    problem.running_var = channel_array(running_var, x, "running_var", layer.training);
    problem.batches = flat<int64_t>(batches, 1, x, "batches");
    problem.skipped = flat<int64_t>(skipped, channels + 1, x, "skipped");
    problem.moments = flat<double>(moments, 3 * channels, x, "moments");
    problem.momentum = momentum.value_or(-1);
    problem.eps = eps;
    problem.table = table.data_ptr<double>();
    problem.slots = slots.data_ptr<int32_t>();
    return problem;
  }

  // Runs a forward that also packs. Returns the sides, or else the scales and the codes.
  static std::pair<Tensor, Tensor> run_packing(Forward& problem, const Tensor& x, const Tensor& out,
                                               int64_t bits) {
    const Layer& layer = problem.layer;
    TORCH_CHECK(bits == 8 || (bits == 1 && side_gives_slope(layer.activation)),
                "abnkit: bits must be 0 or 8, or 1 for a ReLU, leaky ReLU or ReLU6");
    TORCH_CHECK(can_pack(x) && !out.is_alias_of(x), "abnkit: this call cannot be packed");
    const Tensor bytes = x.new_empty(octet_sizes(layer.shape), at::kByte);
    const Tensor codes = bits == 8 ? Backend::empty_like(x, at::kByte) : Tensor();
    problem.packed = packed_form(bytes, codes, x, layer);
    Backend::packed(problem, x);
    return {bytes, codes};
  }

  static at::ScalarType layer_dtype(const Tensor& saved, const Tensor& grad) {
    return (saved.scalar_type() == at::kByte ? grad : saved).scalar_type();
  }

  static void run(const Backward& problem, const Tensor& saved) {
    if (problem.packed.any()) return Backend::packed(problem, saved);
    Backend::backward(problem, saved);
  }

  static Backward describe_backward(const Tensor& saved, at::ScalarType dtype, const Tensor& table,
                                    const MaybeTensor& kept, const MaybeTensor& slots,
                                    bool training, int64_t activation, double param) {
    const bool coded = saved.scalar_type() == at::kByte;
    const bool packed = present(kept) && kept->scalar_type() == at::kByte;
    TORCH_CHECK(packed ? !present(slots) : !coded && present(kept) == present(slots),
                "abnkit: kept channels go with slots, and codes with scales");
    Backward problem{};
    problem.layer = describe_layer(saved, dtype, training, activation, param, present(slots));
    const Shape shape = problem.layer.shape;
    problem.saved = coded ? nullptr : saved.const_data_ptr();
    problem.table = table_of(table, saved);
    problem.slots = flat<int32_t>(slots, shape.channels, saved, "slots");
    if (packed) problem.packed = packed_form(*kept, coded ? saved : Tensor(), saved, problem.layer);
    if (!present(slots)) return problem;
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
