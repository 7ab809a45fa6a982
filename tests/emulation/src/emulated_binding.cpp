// Registers the CUDA backend for CPU tensors, tells the machine each call's buffers, and poisons
// all that the kernels are meant to write.
#include <mutex>

#include "../../../kernels/cuda/backend.h"
#include "machine.h"

namespace emulation {

using namespace abnkit;

struct Device {
  // There is one machine, so calls from several threads take turns.
  struct Guard {
    static inline std::mutex mutex;
    std::lock_guard<std::mutex> lock{mutex};
    explicit Guard(c10::Device) { forget_buffers(); }
  };

  static cudaStream_t stream() { return nullptr; }

  static cuda::Card card(const at::Tensor&) {
    return {int(abnkit_machine.multiprocessors), int(abnkit_machine.shared_bytes)};
  }

  static void output(void* data, size_t bytes) {
    if (data) std::memset(data, 0xff, bytes);
    allow(data, bytes, true);
  }

  static at::Tensor poisoned(const at::Tensor& fresh) {
    output(fresh.data_ptr(), fresh.nbytes());
    return fresh;
  }

  static at::Tensor empty(const at::Tensor& x, at::IntArrayRef sizes, at::ScalarType dtype) {
    return poisoned(x.new_empty(sizes, dtype));
  }

  static at::Tensor empty_like(const at::Tensor& x, at::ScalarType dtype) {
    return poisoned(x.new_empty_strided(x.sizes(), x.strides(), x.options().dtype(dtype)));
  }
};

struct Checked : cuda::Backend<Device> {
  static size_t bytes_of(const ChannelArray& array, int64_t channels) {
    return ((channels - 1) * array.stride + 1) * 16 / cuda::pack_elements(array.dtype);
  }

  static void moments(const at::Tensor& x, const Shape& shape, double* out) {
    allow(x.const_data_ptr(), x.nbytes(), false);
    output(out, 3 * shape.channels * sizeof(double));
    Backend::moments(x, shape, out);
  }

  static at::Tensor forward(const Forward& p, const at::Tensor& x,
                            std::optional<int64_t> capacity) {
    const int64_t channels = p.layer.shape.channels;
    for (const void* input : {p.x, p.residual}) allow(input, x.nbytes(), false);
    allow(p.out, x.nbytes(), true);
    if (p.out != p.x && p.out != p.residual) output(p.out, x.nbytes());
    for (const ChannelArray& array : {p.weight, p.bias}) {
      allow(array.data, bytes_of(array, channels), false);
    }
    for (const ChannelArray& array : {p.running_mean, p.running_var}) {
      allow(array.data, bytes_of(array, channels), p.layer.training);
    }
    allow(p.batches, sizeof(int64_t), p.layer.training);
    allow(p.skipped, (channels + 1) * sizeof(int64_t), p.layer.training);
    allow(p.moments, 3 * channels * sizeof(double), false);
    if (!p.rebuilds) output(p.table, kTableRows * channels * sizeof(double));
    allow(p.table, kTableRows * channels * sizeof(double), false);
    output(p.slots, channels * sizeof(int32_t));
    return Backend::forward(p, x, capacity);
  }

  static void backward(const Backward& p, const at::Tensor& saved) {
    const int64_t channels = p.layer.shape.channels;
    for (const void* input : {p.grad, p.saved, p.residual}) allow(input, saved.nbytes(), false);
    allow(p.kept, saved.nbytes() / channels * p.kept_channels, false);
    allow(p.slots, channels * sizeof(int32_t), false);
    allow(p.table, kTableRows * channels * sizeof(double), false);
    allow(p.sums, 3 * channels * sizeof(double), false);
    output(p.sums_out, 3 * channels * sizeof(double));
    for (const ChannelArray& array : {p.grad_weight, p.grad_bias}) {
      output(array.data, bytes_of(array, channels));
    }
    Backend::backward(p, saved);
  }

  static void packed(const Packing& p, const at::Tensor& like) {
    const int64_t channels = p.blocks.channels, by_block = 2 * p.blocks.count() * channels;
    const int64_t bytes = like.numel() * 16 / cuda::pack_elements(p.layer.dtype);
    for (const void* input : {p.x, p.residual, p.grad}) allow(input, bytes, false);
    allow(p.table, kTableRows * channels * sizeof(double), false);
    allow(p.sums, 3 * channels * sizeof(double), false);
    output(p.coefficients, kCoefficientRows * channels * sizeof(float));
    output(p.partials, by_block * sizeof(float));
    const auto packed_part = [&](void* data, size_t size) {
      p.pass == PackedPass::Pack ? output(data, size) : allow(data, size, false);
    };
    packed_part(p.codes, like.numel());
    packed_part(p.sides, p.blocks.runs() * p.blocks.side_bytes());
    packed_part(p.ranges, by_block * sizeof(float));
    Backend::packed(p, like);
  }
};

}  // namespace emulation

ABN_REGISTER(ABN_NAMESPACE, CPU, emulation::Checked)
