// The ops of abnkit/ops/groups.py over any backend: they check, allocate and describe, and
// `Backend` computes. It provides Guard and empty_like as for ops.h, and
//   forward(problem, x), backward(problem, x)   for a tensor that is not empty
#pragma once

#include <torch/library.h>

#include <array>
#include <tuple>

#include "../common/groups.h"
#include "tensors.h"

namespace abnkit::binding {

template <class Backend>
struct GroupOps {
  using Guard = typename Backend::Guard;
  using MaybeType = std::optional<at::ScalarType>;

  static std::tuple<MaybeTensor, Tensor, Tensor> forward(
      const Tensor& x, const MaybeTensor& residual, const MaybeTensor& weight,
      const MaybeTensor& bias, const MaybeTensor& slope, c10::SymInt group_count, double eps,
      int64_t activation, double param, bool writes) {
    const int64_t groups = group_count.expect_int();
    const Guard guard(x.device());
    TORCH_CHECK(x.dim() >= 2 && groups > 0, "abnkit: expected (N, C, ...) and at least one group");
    const Tensor statistics = x.new_empty({2, x.size(0), groups}, at::kDouble);
    const Tensor affine = x.new_empty({2 + present(slope), x.size(1)}, at::kDouble);
    GroupForward problem{};
    problem.groups = describe(x, x.scalar_type(), statistics, affine, true, activation, param);
    problem.weight = channel_array(weight, x, "weight");
    problem.bias = channel_array(bias, x, "bias");
    problem.slope = channel_array(slope, x, "slope");
    problem.eps = eps;
    if (x.numel() == 0) {
      statistics.zero_();
      affine.zero_();
    }
    const Tensor out = writes ? Backend::empty_like(x, x.scalar_type()) : Tensor();
    normalise(problem, x, residual, out);
    return {maybe(out), statistics, affine};
  }

  static std::tuple<MaybeTensor, MaybeTensor> write(const Tensor& x, const MaybeTensor& residual,
                                                    const Tensor& statistics, const Tensor& affine,
                                                    int64_t activation, double param,
                                                    const Tensor& out, int64_t bits) {
    const Guard guard(x.device());
    check_output(out, x);
    TORCH_CHECK(bits == 0 || bits == 8, "abnkit: bits must be 0 or 8");
    GroupForward problem{};
    problem.groups = describe(x, x.scalar_type(), statistics, affine, false, activation, param);
    problem.rebuilds = true;
    Tensor codes, scales;
    if (bits == 8) {
      codes = Backend::empty_like(x, at::kByte);
      scales = x.new_empty(octet_sizes(shape_of(x)), at::kByte);
      problem.packed = coded_form(scales, codes, problem.groups);
    }
    normalise(problem, x, residual, out);
    return {maybe(scales), maybe(codes)};
  }

  static Tensor rebuild(const Tensor& x, const MaybeTensor& residual, const Tensor& statistics,
                        const Tensor& affine, int64_t activation, double param) {
    const Guard guard(x.device());
    const Tensor out = Backend::empty_like(x, x.scalar_type());
    write(x, residual, statistics, affine, activation, param, out, 0);
    return out;
  }

  static std::tuple<Tensor, Tensor, Tensor> pack(const Tensor& x, const MaybeTensor& residual,
                                                 const Tensor& statistics, const Tensor& affine,
                                                 int64_t activation, double param) {
    const Guard guard(x.device());
    const Tensor out = Backend::empty_like(x, x.scalar_type());
    const auto [scales, codes] = write(x, residual, statistics, affine, activation, param, out, 8);
    return {out, *codes, *scales};
  }

  static std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> backward(
      const Tensor& grad, const Tensor& x, const MaybeTensor& residual, const Tensor& statistics,
      const Tensor& affine, const MaybeTensor& scales, int64_t activation, double param,
      bool training, std::array<bool, 2> wanted, MaybeType weight_dtype, MaybeType bias_dtype,
      MaybeType slope_dtype) {
    const Guard guard(x.device());
    const bool coded = present(scales);
    TORCH_CHECK(coded == (x.scalar_type() == at::kByte), "abnkit: codes go with scales");
    const at::ScalarType dtype = (coded ? grad : x).scalar_type();
    GroupBackward problem{};
    problem.groups = describe(x, dtype, statistics, affine, training, activation, param);
    if (coded) problem.packed = coded_form(*scales, x, problem.groups);
    TORCH_CHECK(problem.groups.prelu || !slope_dtype, "abnkit: only a PReLU has a slope");
    const auto per_channel = [&](MaybeType own) {
      if (!own) return Tensor();
      return x.numel() > 0 ? x.new_empty({x.size(1)}, *own) : x.new_zeros({x.size(1)}, *own);
    };
    const auto full_size = [&](bool is_wanted) {
      return is_wanted ? Backend::empty_like(x, dtype) : Tensor();
    };
    const Tensor grad_x = full_size(wanted[0]);
    const Tensor grad_residual = full_size(wanted[1] && (present(residual) || coded));
    const Tensor grad_weight = per_channel(weight_dtype), grad_bias = per_channel(bias_dtype);
    const Tensor grad_slope = per_channel(slope_dtype);

    // An operand in another layout is staged in a gradient that is about to be written anyway.
    const Tensor grad_in =
        conformed<Backend>(grad, x, dtype, wanted[0] ? grad_x : grad_residual, "grad");
    const Tensor spare = grad_in.is_same(grad_residual) ? Tensor() : grad_residual;
    const Tensor addend = conformed<Backend>(residual, x, dtype, spare, "residual");
    problem.grad = const_data_of(grad_in);
    problem.x = coded ? nullptr : x.const_data_ptr();
    problem.residual = const_data_of(addend);
    problem.grad_x = data_of(grad_x);
    problem.grad_residual = data_of(grad_residual);
    problem.grad_weight = channel_array(grad_weight, x, "grad_weight", true);
    problem.grad_bias = channel_array(grad_bias, x, "grad_bias", true);
    problem.grad_slope = channel_array(grad_slope, x, "grad_slope", true);
    if (x.numel() > 0) Backend::backward(problem, x);
    return {maybe(grad_x), maybe(grad_residual), maybe(grad_weight), maybe(grad_bias),
            maybe(grad_slope)};
  }

  static void register_in(torch::Library& library) {
    library.impl("group_forward", TORCH_FN(forward));
    library.impl("group_write", TORCH_FN(write));
    library.impl("group_rebuild", TORCH_FN(rebuild));
    library.impl("group_pack", TORCH_FN(pack));
    library.impl("group_backward", TORCH_FN(backward));
  }

 private:
  // As can_pack_groups in abnkit/ops/packing.py. Planar samples can be taken as one slab.
  static Packed coded_form(const Tensor& scales, const Tensor& codes, const Groups& groups) {
    const Shape& slab = groups.layer.shape;
    TORCH_CHECK(!groups.prelu && (slab.inner > 1 || slab.numel() % kOctet == 0),
                "abnkit: this call cannot be packed");
    Layer whole = groups.layer;
    whole.shape = shape_of(codes);
    return packed_form(scales, codes, codes, whole);
  }

  // With no `out`, it makes only the tables.
  static void normalise(GroupForward& problem, const Tensor& x, const MaybeTensor& residual,
                        const Tensor& out) {
    const Tensor addend =
        out.defined() ? conformed<Backend>(residual, x, out, "residual") : Tensor();
    problem.x = x.const_data_ptr();
    problem.residual = const_data_of(addend);
    problem.out = data_of(out);
    if (x.numel() > 0) Backend::forward(problem, x);
  }

  static Groups describe(const Tensor& x, at::ScalarType dtype, const Tensor& statistics,
                         const Tensor& affine, bool training, int64_t activation, double param) {
    Layer layer = describe_layer(x, dtype, training, activation, param, false);
    const int64_t channels = x.size(1);
    TORCH_CHECK(statistics.dim() == 3 && affine.dim() == 2,
                "abnkit: these are not forward's tables");
    const int64_t samples = statistics.size(1), groups = statistics.size(2);
    TORCH_CHECK(groups > 0 && channels % groups == 0 && (samples == x.size(0) || samples == 1),
                "abnkit: ", x.sizes(), " does not divide into ", samples, " samples of ", groups,
                " groups");
    const bool prelu = affine.size(0) == 3;
    TORCH_CHECK(!prelu || layer.activation == Activation::LeakyRelu,
                "abnkit: a slope for each channel needs leaky_relu");
    if (samples > 0) layer.shape.outer /= samples;
    return {layer,
            samples,
            channels,
            channels / groups,
            flat<double>(statistics, 2 * samples * groups, x, "statistics"),
            flat<double>(affine, (2 + prelu) * channels, x, "affine"),
            prelu};
  }
};

}  // namespace abnkit::binding

// One more macro, so that a namespace given by -D is expanded before torch pastes it.
#define ABN_REGISTER_GROUPS(name, key, Backend)               \
  TORCH_LIBRARY_IMPL(name, key, library) {                    \
    abnkit::binding::GroupOps<Backend>::register_in(library); \
  }
