// Which calls the node takes. It takes none that abnkit/functional/checks.py would refuse.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include <optional>

namespace abnkit {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

struct Statistics {
  const MaybeTensor &mean, &var, &batches, &skipped;
};

// Strided memory that holds the tensor's values: no subclass, wrapper or lazy sign.
inline bool is_plain(const Tensor& tensor) {
  static constexpr c10::DispatchKeySet kPlain{
      c10::DispatchKey::Dense, c10::DispatchKey::AutogradFunctionality,
      c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::AutocastCPU,
      c10::DispatchKey::AutocastCUDA};
  return (tensor.is_cpu() || tensor.is_cuda()) &&
         (tensor.key_set() - kPlain).highestFunctionalityKey() == c10::DispatchKey::Undefined;
}

// Planar or interleaved.
inline bool is_dense(const Tensor& x) {
  if (x.is_contiguous()) return true;
  int64_t expected = x.size(1);
  if (x.size(1) > 1 && x.stride(1) != 1) return false;
  for (int64_t dim = x.dim() - 1; dim >= 0; --dim) {
    if (dim == 1) continue;
    if (x.size(dim) > 1 && x.stride(dim) != expected) return false;
    expected *= x.size(dim);
  }
  return true;
}

inline bool is_wide(const Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kDouble;
}

inline bool is_beside(const Tensor& tensor, const Tensor& x) {
  return is_plain(tensor) && tensor.device() == x.device();
}

// Autograd refuses to save one that was made under inference_mode.
inline bool is_operand(const Tensor& tensor, const Tensor& x) {
  const bool is_half = tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16;
  return is_beside(tensor, x) && (is_half || is_wide(tensor)) &&
         !(tensor.is_inference() && at::GradMode::is_enabled());
}

inline bool is_per_channel(const MaybeTensor& tensor, const Tensor& x) {
  return !tensor || (is_operand(*tensor, x) && tensor->dim() == 1 && tensor->size(0) == x.size(1));
}

inline bool is_counter(const MaybeTensor& tensor, int64_t numel, const Tensor& x) {
  return !tensor ||
         (is_beside(*tensor, x) && tensor->scalar_type() == at::kLong && tensor->numel() == numel);
}

inline bool is_ordinary(const Tensor& x, const MaybeTensor& residual, const MaybeTensor& weight,
                        const MaybeTensor& bias, const Statistics& running, bool training,
                        bool has_momentum) {
  if (!is_operand(x, x) || x.dim() < 2 || x.numel() == 0 || !is_dense(x)) return false;
  if (training && x.numel() == x.size(1)) return false;
  if (residual && !(is_operand(*residual, x) && residual->sizes() == x.sizes())) return false;
  if (!is_per_channel(weight, x) || !is_per_channel(bias, x)) return false;
  if (!is_counter(running.batches, 1, x) || !is_counter(running.skipped, x.size(1) + 1, x)) {
    return false;
  }
  // With no tensor to give the number of channels, only the module knows it.
  if (!running.mean || !running.var) return training && weight && !running.mean && !running.var;
  return is_per_channel(running.mean, x) && is_wide(*running.mean) &&
         is_per_channel(running.var, x) && is_wide(*running.var) &&
         (has_momentum || !training || running.batches);
}

}  // namespace abnkit
