// Registers the CUDA backend for CPU tensors, tells the machine each call's buffers, and poisons
// all that the kernels are meant to write.
#include <mutex>

#include "../../../kernels/cuda/backend.h"
#include "../../../kernels/cuda/group_backend.h"
#include "machine.h"

namespace emulation {

using namespace abnkit;

struct Device {
  // There is one machine, so calls from several threads take turns.
  struct Guard {
    static inline std::recursive_mutex mutex;
    std::lock_guard<std::recursive_mutex> lock{mutex};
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
    const at::Tensor fresh = x.new_empty(sizes, dtype);
    const bool is_workspace = fresh.dim() == 1;
    if (is_workspace) allow_scratch(fresh.data_ptr(), fresh.nbytes());
    return poisoned(fresh);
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

  static void statistics(const Forward& problem, const at::Tensor& x) {
    announce(problem);
    Backend::statistics(problem, x);
  }

  static at::Tensor forward(const Forward& problem, const at::Tensor& x,
                            std::optional<int64_t> capacity) {
    announce(problem);
    return Backend::forward(problem, x, capacity);
  }

  static void backward(const Backward& problem, const at::Tensor& saved) {
    announce(problem);
    Backend::backward(problem, saved);
  }

  static void packed(const Packing& either, const at::Tensor& like) {
    std::visit([](const auto& problem) { announce(problem); }, either);
    Backend::packed(either, like);
  }

  static size_t full_size(const Layer& layer) {
    return layer.shape.numel() * 16 / cuda::pack_elements(layer.dtype);
  }

  static void announce(const Packed& packed, int64_t numel, bool written) {
    const auto part = [&](void* data, size_t size) {
      written ? output(data, size) : allow(data, size, false);
    };
    part(packed.codes, numel);
    for (void* bytes : {packed.sides, packed.scales}) part(bytes, cuda::divide_up(numel, kOctet));
  }

  static void announce(const Forward& p) {
    const int64_t channels = p.layer.shape.channels, bytes = full_size(p.layer);
    for (const void* input : {p.x, p.residual}) allow(input, bytes, false);
    allow(p.out, bytes, true);
    if (p.out && p.out != p.x && p.out != p.residual) output(p.out, bytes);
    announce(p.packed, p.layer.shape.numel(), p.x != nullptr);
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
  }

  static void announce(const Backward& p) {
    const int64_t channels = p.layer.shape.channels, bytes = full_size(p.layer);
    for (const void* input : {p.grad, p.saved, p.residual}) allow(input, bytes, false);
    allow(p.kept, bytes / channels * p.kept_channels, false);
    announce(p.packed, p.layer.shape.numel(), false);
    allow(p.slots, channels * sizeof(int32_t), false);
    allow(p.table, kTableRows * channels * sizeof(double), false);
    allow(p.sums, 3 * channels * sizeof(double), false);
    output(p.sums_out, 3 * channels * sizeof(double));
    for (const ChannelArray& array : {p.grad_weight, p.grad_bias}) {
      output(array.data, bytes_of(array, channels));
    }
  }
};

struct CheckedGroups : cuda::GroupBackend<Device> {
  // Returns the size of a full tensor.
  static size_t announce(const Groups& groups, bool writes_tables) {
    const auto part = [&](double* data, size_t size) {
      writes_tables ? output(data, size * sizeof(double))
                    : allow(data, size * sizeof(double), false);
    };
    part(groups.statistics, 2 * groups.groups());
    part(groups.affine, (2 + groups.prelu) * groups.channels);
    return groups.slabs * Checked::full_size(groups.layer);
  }

  static void forward(const GroupForward& p, const at::Tensor& x) {
    const size_t bytes = announce(p.groups, !p.rebuilds);
    for (const void* input : {p.x, p.residual}) allow(input, bytes, false);
    allow(p.out, bytes, true);
    for (const ChannelArray& array : {p.weight, p.bias, p.slope}) {
      allow(array.data, Checked::bytes_of(array, p.groups.channels), false);
    }
    Checked::announce(p.packed, x.numel(), true);
    GroupBackend::forward(p, x);
  }

  static void backward(const GroupBackward& p, const at::Tensor& x) {
    const size_t bytes = announce(p.groups, false);
    for (const void* input : {p.grad, p.x, p.residual}) allow(input, bytes, false);
    for (const ChannelArray& array : {p.grad_weight, p.grad_bias, p.grad_slope}) {
      output(array.data, Checked::bytes_of(array, p.groups.channels));
    }
    Checked::announce(p.packed, x.numel(), false);
    GroupBackend::backward(p, x);
  }
};

}  // namespace emulation

ABN_REGISTER(ABN_NAMESPACE, CPU, emulation::Checked)
ABN_REGISTER_GROUPS(ABN_NAMESPACE, CPU, emulation::CheckedGroups)
