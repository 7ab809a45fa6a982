// Makes large results cheaper to fill: faulting one in takes longer than computing it.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>

namespace abnkit::cpu {

constexpr size_t kHugePage = size_t(2) << 20;
constexpr size_t kLarge = 2 * kHugePage;

#if defined(MADV_HUGEPAGE) && defined(MADV_FREE)

// For the huge pages that lie wholly within a block, so that it takes no more memory.
inline void advise(const void* block, size_t bytes, int advice) {
  if (bytes < kLarge) return;
  const auto start = reinterpret_cast<uintptr_t>(block);
  const uintptr_t first = (start + kHugePage - 1) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) & ~(kHugePage - 1), advice);
}

inline void advise_huge_pages(const void* fresh, size_t bytes) {
  advise(fresh, bytes, MADV_HUGEPAGE);
}

// Gives the last two large results that were freed to the next of their size. Meanwhile their
// pages are the system's, to take if it is short of memory. It has no lock for a fork to inherit.
class Recycler final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* block = take(bytes);
    if (!block) {
      block = static_cast<char*>(c10::alloc_cpu(bytes + kHeader)) + kHeader;
      size_of(block) = bytes;
      advise_huge_pages(block, bytes);
    }
    c10::profiledCPUMemoryReporter().New(block, bytes);
    return {block, block, &give_back, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &give_back; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static constexpr size_t kHeader = 64;  // holds the size, and keeps the alignment
  static inline std::atomic<void*> spare[2];

  static size_t& size_of(void* block) {
    return *reinterpret_cast<size_t*>(static_cast<char*>(block) - kHeader);
  }

  static void release(void* block) {
    if (block) c10::free_cpu(static_cast<char*>(block) - kHeader);
  }

  static void* take(size_t bytes) {
    for (auto& slot : spare) {
      void* block = slot.exchange(nullptr);
      if (block && size_of(block) == bytes) return block;
      if (block) release(slot.exchange(block));
    }
    return nullptr;
  }

  static void give_back(void* block) {
    c10::profiledCPUMemoryReporter().Delete(block);
    if (size_of(block) >= kLarge) {
      advise(block, size_of(block), MADV_FREE);
      for (auto& slot : spare) block = block ? slot.exchange(block) : nullptr;
    }
    release(block);
  }
};

#else
inline void advise_huge_pages(const void*, size_t) {}
#endif

inline void advise_huge_pages(const at::Tensor& fresh) {
  advise_huge_pages(fresh.const_data_ptr(), fresh.nbytes());
}

inline at::Tensor fresh_like(const at::Tensor& x, at::ScalarType dtype) {
  c10::Allocator* allocator = c10::GetCPUAllocator();
#if defined(MADV_HUGEPAGE) && defined(MADV_FREE)
  static auto* const recycler = new Recycler;  // tensors may outlive static destructors
  if (x.numel() * c10::elementSize(dtype) >= kLarge) allocator = recycler;
#endif
  return at::detail::empty_strided_generic(x.sizes(), x.strides(), allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
}

}  // namespace abnkit::cpu
