// Registers the CUDA kernels. It includes c10/cuda only, which needs no cuBLAS or cuSPARSE headers.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "backend.h"
#include "group_backend.h"

namespace abnkit::cuda {

struct Gpu {
  using Guard = c10::cuda::CUDAGuard;

  static cudaStream_t stream() { return c10::cuda::getCurrentCUDAStream(); }

  static Card card(const at::Tensor& x) {
    Card card{};
    const int device = x.get_device();
    C10_CUDA_CHECK(
        cudaDeviceGetAttribute(&card.multiprocessors, cudaDevAttrMultiProcessorCount, device));
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&card.shared_bytes,
                                          cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    return card;
  }

  static at::Tensor empty(const at::Tensor& x, at::IntArrayRef sizes, at::ScalarType dtype) {
    return x.new_empty(sizes, dtype);
  }

  static at::Tensor empty_like(const at::Tensor& x, at::ScalarType dtype) {
    return x.new_empty_strided(x.sizes(), x.strides(), x.options().dtype(dtype));
  }
};

}  // namespace abnkit::cuda

ABN_REGISTER(ABN_NAMESPACE, CUDA, abnkit::cuda::Backend<abnkit::cuda::Gpu>)
ABN_REGISTER_GROUPS(ABN_NAMESPACE, CUDA, abnkit::cuda::GroupBackend<abnkit::cuda::Gpu>)
