// Makes fresh tensors cheaper to fill.
#pragma once

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <ATen/core/Tensor.h>

namespace abnkit::cpu {

// Faulting a fresh tensor in, 4 KiB at a time, takes longer than computing it. As NumPy does, ask
// for huge pages from 4 MiB on. They lie wholly within the tensor, so it takes no more memory.
inline void advise_huge_pages([[maybe_unused]] const void* fresh, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = uintptr_t(2) << 20;
  if (bytes < 2 * kPage) return;
  const auto start = reinterpret_cast<uintptr_t>(fresh);
  const uintptr_t first = (start + kPage - 1) & ~(kPage - 1);
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) & ~(kPage - 1), MADV_HUGEPAGE);
#endif
}

inline void advise_huge_pages(const at::Tensor& fresh) {
  advise_huge_pages(fresh.const_data_ptr(), fresh.nbytes());
}

}  // namespace abnkit::cpu
