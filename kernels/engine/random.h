// Lets a random op run again with the numbers that it drew in forward. The user's generator ends
// each step in the state that it would have in stock PyTorch.
#pragma once

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include "tensors.h"

namespace abnkit::engine {

class Draw {
 public:
  // Runs the op of forward by calling `run`. Its arguments end `stack`.
  template <class Run>
  Draw(const c10::OperatorHandle& op, Stack& stack, c10::Device device, const Run& run)
      : argument_(op.schema().argumentIndexWithName("generator")) {
    const size_t first = stack.size() - op.schema().arguments().size();
    IValue* given = argument_ ? &stack[first + *argument_] : nullptr;
    source_ = given && given->isGenerator() ? given->toGenerator()
                                            : at::globalContext().defaultGenerator(device);
    std::unique_lock lock(source_.mutex());
    before_ = source_.clone();
    // Threads often share the CPU's generator. So the op draws from a copy, and they wait for it.
    // A dispatch mode could ask for the generator meanwhile, and would wait for ever.
    if (given && device.is_cpu() && !has_dispatch_modes()) {
      const at::Generator copy = before_.clone();
      *given = copy;
      run();
      source_.set_state(copy.get_state());
    } else {
      lock.unlock();
      run();
      lock.lock();
    }
    after_ = fingerprint(source_);
  }

  void repeat(const c10::OperatorHandle& op, Stack& stack) const {
    at::Generator copy = before_.clone(), source = source_;
    if (argument_) {
      stack[*argument_] = copy;
      op.callBoxed(stack);
    } else {
      exchange_states(source, copy);
      const auto restore = c10::make_scope_exit([&] { exchange_states(source, copy); });
      op.callBoxed(stack);
    }
    TORCH_CHECK(fingerprint(copy) == after_, "abnkit cannot run ", op.schema().name(),
                " again in backward, because another thread drew from the same random generator "
                "while it ran. Give that thread a torch.Generator of its own, or name the module "
                "that calls the op in convert's exclude=");
  }

 private:
  static size_t fingerprint(const at::Generator& generator) {
    const Tensor state = generator.get_state();
    const auto* bytes = static_cast<const char*>(state.const_data_ptr());
    return std::hash<std::string_view>()({bytes, state.nbytes()});
  }

  // On a GPU, `set_state` would reseed the dropout of cuDNN's RNNs.
  static void exchange_states(at::Generator& source, at::Generator& copy) {
    const std::lock_guard lock(source.mutex());
    if (source.device().is_cuda()) {
      const at::Generator old = source.graphsafe_get_state();
      source.graphsafe_set_state(copy);
      copy.graphsafe_set_state(old);
    } else {
      const Tensor old = source.get_state();
      source.set_state(copy.get_state());
      copy.set_state(old);
    }
  }

  const std::optional<int> argument_;  // the place of its generator, if it takes one
  at::Generator source_, before_;
  size_t after_;
};

}  // namespace abnkit::engine
