#include "packed.cuh"

template struct abnkit::cuda::Kernels<abnkit::DType::Float16>;
template struct abnkit::cuda::PackedKernels<abnkit::DType::Float16>;
