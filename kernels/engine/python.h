// How the engine holds Python objects, and the one lock that guards its state.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <mutex>
#include <optional>

namespace abnkit::engine {

namespace py = pybind11;

// A Python object that may be copied and destroyed on a thread that does not hold the GIL.
using Object = std::shared_ptr<py::object>;

inline Object keep(py::object object) {
  if (object.is_none()) return nullptr;
  return {new py::object(std::move(object)), [](py::object* held) {
            if (!Py_IsInitialized()) return;
            const py::gil_scoped_acquire gil;
            delete held;
          }};
}

// abnkit/remat/engine.py sets these when it loads the library. They are never freed.
inline py::handle parameter_class, kernels_for;

// A barrier can fire on any thread, so all tapes and values share this lock. Its holder may call
// Python, and so a thread lets go of the GIL while it waits.
class Lock {
 public:
  Lock() {
    if (mutex_.try_lock()) return;
    std::optional<py::gil_scoped_release> waiting;
    if (PyGILState_Check()) waiting.emplace();
    mutex_.lock();
  }
  ~Lock() { mutex_.unlock(); }
  Lock(const Lock&) = delete;

  // After a fork, the thread that held it may be gone.
  static void reset() { new (&mutex_) std::recursive_mutex; }

 private:
  static inline std::recursive_mutex mutex_;
};

}  // namespace abnkit::engine
