// Counts what a device's allocator gives out. It changes neither PyTorch's peak statistics nor what
// a profiler sees.
#pragma once

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <deque>

#include "tensors.h"

namespace abnkit::engine {

struct AllocatorCounts {
  int64_t current = 0, peak = 0, total = 0;  // `total` is all that it has ever given out
};

// Wraps the CPU's allocator, which keeps no counts. It counts only while a step is measured.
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

  static bool has_counted(const void* block) {
    const std::lock_guard lock(mutex_);
    return sizes_.count(const_cast<void*>(block));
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

// The bytes that one step has added on one device, without the gradients that its parameters have
// gained. Every method needs the lock.
//
// An allocator cannot tell whose bytes it gives out. So the steps on a device take turns, and each
// counts only what changes during its own.
class Counter {
 public:
  explicit Counter(c10::Device device) : device(device) {
    is_valid = device.is_cpu() || find_gpu_allocator();
    if (device.is_cpu() && !has_rival()) CountingAllocator::restart(true);
    for (Counter* other : counters_) {
      if (other->device == device && other->is_in_forward) is_valid = other->is_valid = false;
    }
    counters_.push_back(this);
  }

  ~Counter() {
    const Lock lock;
    std::erase(counters_, this);
    if (is_thorough_) update_sampler();
    if (device.is_cpu() && !has_rival()) CountingAllocator::restart(false);
  }

  Counter(const Counter&) = delete;

  void take_turn() {
    if (has_turn_ || !is_valid) return;
    for (Counter* other : counters_) {
      if (other->device != device || !other->has_turn_) continue;
      other->update();
      other->has_turn_ = false;
    }
    const int64_t paused = level();
    highest_ = (counts_ = read()).current;
    zero_ = counts_.current - paused;
    has_turn_ = true;
  }

  int64_t level() const { return counts_.current - zero_; }

  // Raises each of `peaks` to the highest count since the last call.
  void update() {
    if (!has_turn_) return;
    sample();
    const int64_t highest = std::exchange(highest_, counts_.current);
    const int64_t peak = highest - zero_;
    // A block of code may begin with `zero_grad`, and the step starts from what that leaves.
    if (weights_.empty()) zero_ = std::min(zero_, counts_.current);
    for (int64_t* listener : peaks) *listener = std::max(*listener, peak);
  }

  // Has a GPU read after every op, which takes too long for a step that is known already.
  void be_thorough() {
    if (gpu_allocator_ && !std::exchange(is_thorough_, true)) update_sampler();
  }

  void forget_peak() {
    if (has_turn_) highest_ = (counts_ = read()).current;
  }

  void add_weight(const Tensor& tensor) {
    if (!is_valid || !is_parameter(tensor)) return;
    const Tensor leaf = tensor.is_view() ? Tensor(tensor._base()) : tensor;
    if (!leaf.is_leaf() || !seen_.insert(leaf.unsafeGetTensorImpl()).second) return;
    Weight& weight = weights_.emplace_back(leaf, at::sequence_number::peek());
    if (!leaf.grad().defined()) return;
    note_gradient(weight);
    const void* block = weight.bytes ? leaf.grad().storage().data() : nullptr;
    if (!gpu_allocator_ && !CountingAllocator::has_counted(block)) weight.bytes = 0;
  }

  // `zero_grad` may come between forward and backward, or between two passes.
  void find_cleared_gradients() {
    waiting_.clear();
    for (Weight& weight : weights_) {
      if (weight.gradient && weight.gradient->expired()) {
        zero_ -= weight.bytes;
        highest_ -= std::exchange(weight.bytes, 0);
        weight.gradient.reset();
      }
      if (!weight.leaf.grad().defined()) waiting_.push_back(&weight);
    }
  }

  // The bytes of the gradients that the weights have yet to get.
  size_t missing_gradients() const {
    size_t bytes = 0;
    for (const Weight& weight : weights_) {
      if (!weight.leaf.grad().defined() && is_plain(weight.leaf)) bytes += weight.leaf.nbytes();
    }
    return bytes;
  }

  // Backward has come down to this autograd node.
  void find_new_gradients(uint64_t node) {
    for (size_t next = waiting_.size(); next-- > 0 && waiting_[next]->node >= node;) {
      if (!waiting_[next]->leaf.grad().defined()) continue;
      note_gradient(*waiting_[next]);
      zero_ += waiting_[next]->bytes;
      waiting_.erase(waiting_.begin() + next);
    }
  }

  const c10::Device device;
  bool is_valid;  // false on the meta device, and for forward passes that run side by side
  bool is_in_forward = false;
  std::vector<int64_t*> peaks;

 private:
  struct Weight {
    Weight(Tensor leaf, uint64_t node) : leaf(std::move(leaf)), node(node) {}
    Tensor leaf;
    uint64_t node;  // of its first reader
    std::optional<c10::weak_intrusive_ptr<StorageImpl>> gradient;
    size_t bytes = 0;  // by which the allocator's count falls when the gradient is freed
  };

  // DistributedDataParallel may make a gradient a view of a bucket that was there before.
  static void note_gradient(Weight& weight) {
    const Tensor& grad = weight.leaf.grad();
    if (!is_plain(grad) || grad.is_view() || grad.storage().nbytes() != grad.nbytes()) return;
    weight.gradient.emplace(grad.storage().getWeakStorageImpl());
    weight.bytes = grad.nbytes();
  }

  bool has_rival() const { return std::ranges::count(counters_, device, &Counter::device); }

  // A GPU's peak belongs to the user, so it is never reset. Between two readings, the count has
  // risen by no more than all that was given out. That bound is close only with a reading after
  // every op. Without those, this notes no more than is certain.
  void sample() {
    const AllocatorCounts before = std::exchange(counts_, read());
    const int64_t bound = std::min(counts_.peak, before.current + counts_.total - before.total);
    const bool is_close = !gpu_allocator_ || is_thorough_ || counts_.peak > before.peak;
    highest_ = std::max({highest_, is_close ? bound : 0, counts_.current});
  }

  static void update_sampler() {
    static const auto sampler = at::addGlobalCallback(
        at::RecordFunctionCallback(nullptr, sample_gpus).scopes({at::RecordScope::FUNCTION}));
    const bool is_wanted = std::ranges::any_of(counters_, &Counter::is_thorough_);
    is_wanted ? at::reenableCallback(sampler) : at::disableCallback(sampler);
  }

  static void sample_gpus(const at::RecordFunction&, at::ObserverContext*) {
    const Lock lock;
    for (Counter* counter : counters_) {
      if (counter->has_turn_ && counter->gpu_allocator_) counter->sample();
    }
  }

  bool find_gpu_allocator() {
    if (!device.is_cuda()) return false;
    gpu_allocator_ = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
    return gpu_allocator_ && gpu_allocator_->initialized();
  }

  AllocatorCounts read() const {
    if (!gpu_allocator_) return CountingAllocator::read();
    const auto bytes = gpu_allocator_->getDeviceStats(device.index()).allocated_bytes[0];
    return {bytes.current, bytes.peak, bytes.allocated};
  }

  static inline auto& counters_ = *new std::vector<Counter*>;
  c10::DeviceAllocator* gpu_allocator_ = nullptr;
  bool has_turn_ = false, is_thorough_ = false;
  AllocatorCounts counts_;
  int64_t zero_ = 0, highest_ = 0;
  std::deque<Weight> weights_;    // in the order of forward
  std::vector<Weight*> waiting_;  // those that have no gradient yet
  ska::flat_hash_set<c10::TensorImpl*> seen_;
};

}  // namespace abnkit::engine
