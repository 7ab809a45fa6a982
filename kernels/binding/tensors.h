// Checks tensors and describes them to the kernels. The layers give friendlier errors first;
// these checks keep a direct call of an op from reading or writing out of bounds.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "../common/packing.h"

namespace abnkit::binding {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

inline bool present(const MaybeTensor& tensor) { return tensor && tensor->defined(); }

// A sharding tool frees a tensor's storage and leaves its sizes. Its null pointer must not reach a
// kernel, which would take it for an absent operand.
inline void check_allocated(const Tensor& tensor, const char* name) {
  if (tensor.numel() == 0) return;
  int64_t last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  TORCH_CHECK(tensor.storage().nbytes() >= size_t(last + 1) * tensor.itemsize(),
              "abnkit: the memory of ", name, " has been freed");
}

inline void* data_of(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr() : nullptr;
}

inline const void* const_data_of(const Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}

inline MaybeTensor maybe(const Tensor& tensor) {
  return tensor.defined() ? MaybeTensor(tensor) : std::nullopt;
}

inline DType dtype_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kDouble: return DType::Float64;
    case at::kFloat: return DType::Float32;
    case at::kHalf: return DType::Float16;
    case at::kBFloat16: return DType::BFloat16;
    default: TORCH_CHECK(false, "abnkit: no kernel for ", dtype);
  }
}

inline DType dtype_of(const Tensor& tensor) { return dtype_of(tensor.scalar_type()); }

inline bool is_interleaved(const Tensor& x) {
  int64_t expected = x.size(1);
  if (x.size(1) > 1 && x.stride(1) != 1) return false;
  for (int64_t dim = x.dim() - 1; dim >= 0; --dim) {
    if (dim == 1) continue;
    if (x.size(dim) > 1 && x.stride(dim) != expected) return false;
    expected *= x.size(dim);
  }
  return true;
}

inline Shape shape_of(const Tensor& x) {
  TORCH_CHECK(x.dim() >= 2 && x.size(1) > 0, "abnkit: expected (N, C, ...), got ", x.sizes());
  const int64_t channels = x.size(1), count = x.numel() / channels;
  check_allocated(x, "the input");
  if (count == 0) return {0, channels, 1};
  if (x.is_contiguous()) return {x.size(0), channels, count / x.size(0)};
  TORCH_CHECK(is_interleaved(x), "abnkit: the tensor is neither planar nor interleaved");
  return {count, channels, 1};
}

// As can_pack in abnkit/ops/packing.py.
inline bool can_pack(const Shape& shape, DType dtype) {
  const bool fills_octets = shape.inner == 1 || shape.inner >= kOctet;
  return dtype != DType::Float64 && shape.count() > 0 && fills_octets;
}

inline bool can_pack(const Tensor& x) { return can_pack(shape_of(x), dtype_of(x)); }

inline void check_matches(const Tensor& tensor, const Tensor& like, const char* name) {
  TORCH_CHECK(tensor.sizes() == like.sizes() && tensor.device() == like.device(), "abnkit: ", name,
              " must be ", like.sizes(), " on ", like.device());
  check_allocated(tensor, name);
}

inline bool strided_like(const Tensor& tensor, const Tensor& like) {
  for (int64_t dim = 0; dim < like.dim() && like.numel() > 0; ++dim) {
    if (like.size(dim) > 1 && tensor.stride(dim) != like.stride(dim)) return false;
  }
  return true;
}

inline bool laid_out_like(const Tensor& tensor, const Tensor& like) {
  return tensor.scalar_type() == like.scalar_type() && strided_like(tensor, like);
}

inline void check_output(const Tensor& out, const Tensor& x) {
  check_matches(out, x, "out");
  TORCH_CHECK(laid_out_like(out, x), "abnkit: out must have the input's dtype and layout");
}

// `tensor` in `dtype` and the layout of `like`: itself if it can be, else a copy in `buffer`.
template <class Backend>
Tensor conformed(const MaybeTensor& tensor, const Tensor& like, at::ScalarType dtype,
                 const Tensor& buffer, const char* name) {
  if (!present(tensor)) return {};
  check_matches(*tensor, like, name);
  if (tensor->scalar_type() == dtype && strided_like(*tensor, like)) return *tensor;
  return (buffer.defined() ? buffer : Backend::empty_like(like, dtype)).copy_(*tensor);
}

template <class Backend>
Tensor conformed(const MaybeTensor& tensor, const Tensor& like, const Tensor& buffer,
                 const char* name) {
  return conformed<Backend>(tensor, like, like.scalar_type(), buffer, name);
}

// The engine takes a request for a mutable pointer to mean a write, so only writers make one.
inline ChannelArray channel_array(const MaybeTensor& tensor, const Tensor& x, const char* name,
                                  bool writes = false) {
  if (!present(tensor)) return {nullptr, 0, DType::Float32};
  TORCH_CHECK(tensor->dim() == 1 && tensor->size(0) == x.size(1) && tensor->device() == x.device(),
              "abnkit: ", name, " must hold ", x.size(1), " values on ", x.device());
  check_allocated(*tensor, name);
  void* data = writes ? tensor->data_ptr() : const_cast<void*>(tensor->const_data_ptr());
  return {data, tensor->stride(0), dtype_of(*tensor)};
}

// The elements of a small contiguous tensor of a fixed dtype, or null.
template <class T>
T* flat(const MaybeTensor& tensor, int64_t numel, const Tensor& x, const char* name) {
  if (!present(tensor)) return nullptr;
  TORCH_CHECK(tensor->is_contiguous() && tensor->numel() == numel && tensor->device() == x.device(),
              "abnkit: ", name, " must hold ", numel, " contiguous values on ", x.device());
  check_allocated(*tensor, name);
  return tensor->data_ptr<T>();
}

// Of sides or scales. They follow the order in memory, so their sizes say which layout that was.
inline at::DimVector octet_sizes(const Shape& shape) {
  const int64_t octets = (shape.numel() + kOctet - 1) / kOctet;
  return shape.inner > 1 ? at::DimVector{octets} : at::DimVector{octets, 1};
}

// `bytes` are the scales if there are codes, and else the sides.
inline Packed packed_form(const Tensor& bytes, const Tensor& codes, const Tensor& like,
                          const Layer& layer) {
  TORCH_CHECK(can_pack(layer.shape, layer.dtype) &&
                  bytes.sizes().equals(octet_sizes(layer.shape)) &&
                  (codes.defined() || side_gives_slope(layer.activation)),
              "abnkit: these sides or scales do not belong to this tensor, layout and activation");
  uint8_t* data = flat<uint8_t>(bytes, bytes.numel(), like, "sides or scales");
  if (!codes.defined()) return {data, nullptr, nullptr};
  return {nullptr, codes.data_ptr<uint8_t>(), data};
}

inline double* table_of(const Tensor& table, const Tensor& x) {
  return flat<double>(table, kTableRows * x.size(1), x, "table");
}

inline Layer describe_layer(const Tensor& x, at::ScalarType dtype, bool training,
                            int64_t activation, double param, bool inverts) {
  TORCH_CHECK(activation >= 0 && activation < int64_t(Activation::End),
              "abnkit: unknown activation ", activation);
  const auto kind = Activation(activation);
  if (kind == Activation::Identity) param = 1;
  TORCH_CHECK(!inverts || (kind <= Activation::Elu && param > 0),
              "abnkit: this activation has no inverse");
  return {shape_of(x), dtype_of(dtype), training, kind, param};
}

}  // namespace abnkit::binding
