// The engine's saved-tensor hooks. They are installed round each op and taken off again, since
// `torch.func` refuses to start while any are installed.
#pragma once

#include <torch/csrc/PyInterpreter.h>

#include "rules.h"
#include "tape.h"

namespace abnkit::engine {

// An op saves its result before the engine has seen that result. So a save holds the tensor itself
// until the op has returned.
using PendingSaves = c10::SmallVector<std::pair<std::shared_ptr<Saved>, Tensor>, 4>;

inline thread_local PendingSaves* pending_saves = nullptr;
inline py::handle pack_hook, unpack_hook;  // set by module.cpp

// Holds the tensor as autograd would. An output would keep its own node alive, and a leaf's `.data`
// may be swapped and put back.
inline void hold_tensor(Saved& saved, const Tensor& tensor) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  saved.tensor = tensor.grad_fn() ? tensor.tensor_data() : tensor;
}

inline std::shared_ptr<Saved> pack(const Tensor& tensor) {
  auto saved = std::make_shared<Saved>();
  saved->check = VersionCheck(tensor);
  if (pending_saves) {
    saved->tensor = pending_saves->emplace_back(saved, tensor).second;
  } else {
    hold_tensor(*saved, tensor);
  }
  return saved;
}

class HooksInstalled {
 public:
  explicit HooksInstalled(PendingSaves& saves)
      : outer_saves_(std::exchange(pending_saves, &saves)) {
    // Copying the hooks takes the GIL, so they are moved in and out of a pool.
    if (pool().empty()) {
      const py::gil_scoped_acquire gil;
      pool().emplace_back(c10::SafePyObject(pack_hook.inc_ref().ptr(), getPyInterpreter()),
                          c10::SafePyObject(unpack_hook.inc_ref().ptr(), getPyInterpreter()));
    }
    auto& [pack, unpack] = pool().back();
    at::SavedTensorDefaultHooks::push_hooks(std::move(pack), std::move(unpack));
    pool().pop_back();
  }

  ~HooksInstalled() {
    pool().push_back(at::SavedTensorDefaultHooks::pop_hooks());
    pending_saves = outer_saves_;
  }

 private:
  using Hooks = std::pair<c10::SafePyObject, c10::SafePyObject>;

  // A thread may end after Python has, so its hooks are let go of without a call into Python.
  struct Pool : std::vector<Hooks> {
    ~Pool() {
      for (auto& [pack, unpack] : *this) pack.release(), unpack.release();
    }
  };

  static Pool& pool() {
    thread_local Pool pool;
    return pool;
  }

  PendingSaves* outer_saves_;
};

// Decides what a save holds, once its op has returned.
inline void resolve_save(Tape& tape, const std::shared_ptr<Saved>& saved, const Tensor& tensor,
                         int64_t step, Fidelity fidelity) {
  const ValuePtr value = is_plain(tensor) ? find_value(tensor) : nullptr;
  const bool may_round = fidelity == Fidelity::kAny && !tape.exclusions;
  ValuePtr source = value && value->stand_in && may_round ? value->stand_in : value;
  bool refers = value && !value->is_exposed && !value->is_borrowed && !is_parameter(tensor) &&
                tape.owns_stream(tensor.device());
  // Only abnkit's own kernels are sure to give the same bits again.
  if (refers && fidelity == Fidelity::kSameBits) refers = !tape.recorder && source->depth == 0;
  if (refers && fidelity != Fidelity::kAny) refers = !source->is_approximate;
  if (refers && tape.recorder) refers = tape.has_traced(*source);
  if (refers && !tape.recorder) refers = !tape.exclusions && (source->recipe || !tape.outer);
  if (!refers) {
    if (tape.recorder) tape.note_save(saved, step);
    if (!tape.outer) return hold_tensor(*saved, tensor);
    saved->tensor = Tensor();
    Lowered lowered;
    lowered.add(value);
    if (value) value->is_saved_outside = true;
    saved->handed.emplace(tensor, *tape.outer);
    return;
  }
  saved->tensor = Tensor();
  if (!source->recipe && !source->handed) source->held = tensor.storage();
  tape.save(saved, {std::move(source), View::of(tensor)}, step);
  // The outer hooks would have turned off the version check, and might have taken a copy.
  if (tape.outer) saved->check = {};
  value->readers.push_back(saved);
  tape.hand_over_now(saved.get());
}

// Calls Python code that applies an autograd function, whose saves would otherwise pass no hook.
inline py::object call_with_hooks(Tape& tape, const py::function& apply) {
  PendingSaves saves;
  py::object result;
  {
    const HooksInstalled hooks(saves);
    result = apply();
  }
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const Lock lock;
  for (const auto& [saved, tensor] : saves)
    resolve_save(tape, saved, tensor, tape.step(), Fidelity::kAny);
  return result;
}

}  // namespace abnkit::engine
