// Work on PyTorch's own thread pool. Its C entry points need no OpenMP flag here, so no compiler
// can bring in a second runtime or silently fall back to one thread.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>

namespace abnkit::cpu {

// Below this many elements, waking a thread costs more than it saves.
constexpr int64_t kElementsPerTask = 16384;

inline int64_t tasks_for(int64_t elements) {
  uint32_t threads = 1;
  torch_get_num_threads(&threads);
  return std::clamp<int64_t>(elements / kElementsPerTask, 1, threads);
}

// Either tasks take whole items, or they take one item at a time together.
struct Tasks {
  int64_t across, within;
};

inline Tasks divide_work(int64_t items, int64_t elements_each, int64_t most_tasks = INT64_MAX) {
  const int64_t across = std::min({tasks_for(items * elements_each), items, most_tasks});
  const int64_t within = std::min(tasks_for(elements_each), most_tasks);
  const int64_t rounds = (items + across - 1) / across;
  // Sharing an item costs a barrier a pass, so it has to keep clearly more threads busy.
  return 4 * within * rounds > 5 * items ? Tasks{1, within} : Tasks{across, 1};
}

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

inline Range share_of(int64_t size, int64_t task, int64_t tasks) {
  return {size * task / tasks, size * (task + 1) / tasks};
}

// Callers tie work and partial sums to the task's number, never to a thread, so results repeat.
template <class Work>
void run_tasks(int64_t tasks, Work work) {
  if (tasks == 1) return work(0);
  const auto run = [](int64_t begin, int64_t end, void* context) {
    for (int64_t task = begin; task < end; ++task) (*static_cast<Work*>(context))(task);
  };
  if (torch_parallel_for(0, tasks, 1, run, &work) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("abnkit: a worker thread failed, probably for lack of memory");
  }
}

}  // namespace abnkit::cpu
