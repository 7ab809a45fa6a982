// Counts what a device's allocator gives out during one step under a budget. It changes neither
// PyTorch's peak statistics nor what a profiler sees.
#pragma once

#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>

#include "tensors.h"

namespace abnkit::engine {

struct AllocatorCounts {
  int64_t current = 0, peak = 0, total = 0;  // `total` is all that it has ever given out
};

// Wraps the CPU's allocator, which keeps no counts. It knows only the blocks of the present step.
class CountingAllocator final : public c10::Allocator {
 public:
  static CountingAllocator& installed() {
    static auto* const allocator = new CountingAllocator;
    return *allocator;
  }

  static void restart(bool is_on) {
    installed();
    const std::lock_guard lock(mutex_);
    sizes_.clear();
    counts_ = {};
    is_on_ = is_on;
  }

  // The peak is the highest count since the last reading.
  static AllocatorCounts read() {
    const std::lock_guard lock(mutex_);
    const AllocatorCounts counts = counts_;
    counts_.peak = counts_.current;
    return counts;
  }

  at::DataPtr allocate(size_t bytes) override {
    at::DataPtr block = inner_->allocate(bytes);
    if (!is_on_ || !bytes || !block.compare_exchange_deleter(free_, release)) return block;
    const std::lock_guard lock(mutex_);
    sizes_[block.get_context()] = bytes;
    counts_.total += bytes;
    counts_.peak = std::max(counts_.peak, counts_.current += bytes);
    return block;
  }

  // oneDNN takes its workspaces through the raw interface.
  c10::DeleterFnPtr raw_deleter() const override { return free_ ? release : nullptr; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner_->copy_data(to, from, bytes);
  }

 private:
  CountingAllocator() : inner_(c10::GetCPUAllocator()) {
    free_ = inner_->raw_deleter();
    // A data loader forks its workers, which must not inherit a lock that another thread holds.
    const auto unlock = [] { mutex_.unlock(); };
    pthread_atfork([] { mutex_.lock(); }, unlock, [] { is_on_ = false, mutex_.unlock(); });
    c10::SetCPUAllocator(this);
  }

  static void release(void* block) {
    if (is_on_) {
      const std::lock_guard lock(mutex_);
      if (const auto found = sizes_.find(block); found != sizes_.end()) {
        counts_.current -= found->second;
        sizes_.erase(found);
      }
    }
    free_(block);
  }

  c10::Allocator* inner_;
  static inline c10::DeleterFnPtr free_;
  static inline std::atomic<bool> is_on_;
  static inline std::mutex mutex_;
  static inline auto& sizes_ = *new ska::flat_hash_map<void*, size_t>;
  static inline AllocatorCounts counts_;
};

// This mirrors `Readings` of abnkit/remat/corrections.py, which explains the fields.
struct Readings {
  std::vector<std::pair<int64_t, int64_t>> forward;
  int64_t first = 0;
  std::vector<int64_t> held;
  std::optional<int64_t> end;
  int64_t loss = 0;
  std::vector<std::array<int64_t, 4>> backward;
  int64_t peak = 0;
};

// Every method needs the lock. A count is of bytes above the start of the step, without the
// gradients that parameters have gained since.
class Meter {
 public:
  // An allocator cannot tell whose bytes it gives out, so a step is measured only while no other
  // step runs on its device.
  explicit Meter(c10::Device device) : device_(device) {
    const bool is_alone = std::ranges::none_of(meters_, [&](const Meter* other) {
      return other->device_ == device && other->is_in_forward_;
    });
    stop_others();
    meters_.push_back(this);
    if (device.is_cpu() && is_alone) CountingAllocator::restart(true);
    is_running_ = is_alone && (device.is_cpu() || find_gpu_allocator());
    if (is_running_) zero_ = (counts_ = read()).current;
  }

  ~Meter() {
    const Lock lock;
    stop();
    std::erase(meters_, this);
  }

  Meter(const Meter&) = delete;

  void before_op() {
    if (is_running_) forward_peak_ = std::max(forward_peak_, take_peak());
  }

  // Returns the bytes that the op needed only while it ran.
  int64_t after_op() {
    if (!is_running_) return 0;
    const int64_t peak = take_peak();
    forward_peak_ = std::max(forward_peak_, peak);
    return peak - level();
  }

  void add_value(int64_t workspace) {
    if (!is_running_) return;
    readings.forward.emplace_back(std::max(std::exchange(forward_peak_, 0), take_peak()),
                                  workspace);
  }

  void add_weight(const Tensor& tensor, int64_t step) {
    if (!is_running_ || !tensor.requires_grad() || !is_parameter(tensor)) return;
    const Tensor leaf = tensor.is_view() ? Tensor(tensor._base()) : tensor;
    if (!leaf.is_leaf() || !seen_.insert(leaf.unsafeGetTensorImpl()).second) return;
    Weight& weight = weights_.emplace_back(leaf, step);
    if (const size_t bytes = gradient_bytes(leaf)) {
      weight.gradient.emplace(leaf.grad().storage().getWeakStorageImpl());
      weight.bytes = bytes;
    }
  }

  void end_forward() {
    is_in_forward_ = false;
    if (!is_running_) return;
    take_peak();
    readings.end = level();
  }

  // The loss begins once the values that the plan keeps are there.
  void begin_loss() {
    if (is_running_) take_peak();
  }

  // Calls `replay` as backward comes to a step.
  template <class Replay>
  void begin_step(int64_t step, const Replay& replay) {
    stop_others();
    if (is_running_) end_step(step);
    replay();
    if (!is_running_) return;
    const int64_t replay_peak = take_peak();
    readings.backward.push_back({step, replay_peak, level(), level()});
    is_in_step_ = true;
  }

  void end_backward(bool is_retained) {
    if (is_running_) end_step(-1);
    if (!is_retained) stop();
  }

  Readings readings;

 private:
  struct Weight {
    Weight(Tensor leaf, int64_t step) : leaf(std::move(leaf)), step(step) {}
    Tensor leaf;
    int64_t step;                                                  // of its first reader
    std::optional<c10::weak_intrusive_ptr<StorageImpl>> gradient;  // as forward found it
    size_t bytes = 0;
  };

  // DistributedDataParallel may make a gradient a view of a bucket that was there before.
  static size_t gradient_bytes(const Tensor& leaf) {
    const Tensor& grad = leaf.grad();
    return is_plain(grad) && !grad.is_view() && grad.storage().nbytes() == grad.nbytes()
               ? grad.nbytes()
               : 0;
  }

  void end_step(int64_t next) {
    if (!is_in_step_) forget_cleared_gradients();
    for (size_t index = weights_.size(); index-- > 0 && weights_[index].step >= next;) {
      const Weight& weight = weights_[index];
      if (!weight.leaf.grad().defined()) continue;
      if (!weight.gradient) zero_ += gradient_bytes(weight.leaf);
      weights_.erase(weights_.begin() + index);
    }
    int64_t& peak = std::exchange(is_in_step_, false) ? readings.backward.back()[3] : readings.loss;
    peak = std::max(peak, take_peak());
  }

  // Some loops call `zero_grad` between forward and backward, which lowers a GPU's count.
  void forget_cleared_gradients() {
    for (Weight& weight : weights_) {
      if (!weight.gradient || !weight.gradient->expired()) continue;
      if (gpu_allocator_) zero_ -= weight.bytes, highest_ -= weight.bytes;
      weight.gradient.reset();
    }
  }

  void stop() {
    if (std::exchange(is_running_, false) && device_.is_cpu()) CountingAllocator::restart(false);
    weights_.clear();
  }

  void stop_others() {
    for (Meter* other : meters_) {
      if (other == this || other->device_ != device_ || !other->is_running_) continue;
      if (other->is_in_step_) other->end_step(-1);
      other->stop();
    }
  }

  // A GPU's peak belongs to the user, so it is never reset. Between two readings, the count has
  // risen by no more than all that was given out, and a reading after each node keeps that close.
  void sample() {
    const AllocatorCounts before = std::exchange(counts_, read());
    const int64_t bound = std::min(counts_.peak, before.current + counts_.total - before.total);
    highest_ = std::max({highest_, bound, counts_.current});
  }

  bool find_gpu_allocator() {
    if (!device_.is_cuda()) return false;
    gpu_allocator_ = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device_.type()));
    static const auto after_each_node = at::addGlobalCallback(
        at::RecordFunctionCallback(nullptr, [](const at::RecordFunction&, at::ObserverContext*) {
          const Lock lock;
          for (Meter* meter : meters_) {
            if (meter->is_running_ && meter->gpu_allocator_) meter->sample();
          }
        }).scopes({at::RecordScope::BACKWARD_FUNCTION}));
    return after_each_node && gpu_allocator_ && gpu_allocator_->initialized();
  }

  AllocatorCounts read() const {
    if (!gpu_allocator_) return CountingAllocator::read();
    const auto bytes = gpu_allocator_->getDeviceStats(device_.index()).allocated_bytes[0];
    return {bytes.current, bytes.peak, bytes.allocated};
  }

  int64_t level() const { return counts_.current - zero_; }

  // Returns the highest count since the last call.
  int64_t take_peak() {
    sample();
    const int64_t peak = std::exchange(highest_, counts_.current) - zero_;
    readings.peak = std::max(readings.peak, peak);
    return peak;
  }

  static inline auto& meters_ = *new std::vector<Meter*>;
  const c10::Device device_;
  c10::DeviceAllocator* gpu_allocator_ = nullptr;
  bool is_running_ = false, is_in_forward_ = true, is_in_step_ = false;
  AllocatorCounts counts_;
  int64_t zero_ = 0, highest_ = 0, forward_peak_ = 0;
  std::vector<Weight> weights_;  // whose gradients are still to come, in the order of forward
  ska::flat_hash_set<c10::TensorImpl*> seen_;
};

}  // namespace abnkit::engine
