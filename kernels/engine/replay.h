// Makes values again from their recipes.
#pragma once

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "values.h"

namespace abnkit::engine {

inline bool is_available(const Value& value) {
  return value.held || value.handed || (value.home && !value.home->expired());
}

// A hook or a backend's flags can change the layout of what comes back.
inline Storage laid_out(const Tensor& tensor, const View& view) {
  if (View::of(tensor) == view) return tensor.storage();
  const Unseen unseen;
  const Tensor like =
      at::empty_strided(view.sizes, view.strides, tensor.options().dtype(view.dtype));
  return like.copy_(tensor).storage();
}

// The value must be available.
inline Storage memory_of(const Value& value) {
  Storage storage = value.held ? value.held : value.at_home();
  if (!storage) return laid_out(value.handed->get(), value.view);
  TORCH_CHECK(storage.nbytes() >= value.bytes && !value.unguarded.is_modified(),
              "A tensor of shape ", c10::IntArrayRef(value.view.sizes),
              " has been modified by an inplace operation, or freed, since forward, and abnkit "
              "needs it to run an op again in backward. Step the optimizer after backward, or name "
              "the module that reads the tensor in convert's exclude=");
  return storage;
}

// Runs the recipe, whose inputs must be available. It may write over a first input that is spent.
inline void remake(Value& value, bool first_is_spent) {
  const Recipe& recipe = *value.recipe;
  Stack stack = recipe.arguments;
  Lowered lowered;
  for (const auto& [argument, item, ref] : recipe.inputs) {
    Storage storage = memory_of(*ref.value);
    if (recipe.in_place && argument == 0) {
      // Autograd may still have a view of it, from an earlier step.
      const bool is_free = first_is_spent && ref.value->recipe && !ref.value->home &&
                           count_owners(storage.getWeakStorageImpl()) == 2;
      if (!is_free) storage = copy_of(storage);
    }
    lowered.add(ref.value);
    if (item < 0) {
      stack[argument] = ref.view.on(std::move(storage));
    } else {
      auto list = stack[argument].toList().copy();
      list.set(item, ref.view.on(std::move(storage)));
      stack[argument] = std::move(list);
    }
  }
  const Unseen unseen;
  if (const View& view = value.view; recipe.fills) {
    stack[0] =
        at::empty_strided(view.sizes, view.strides, at::device(*recipe.fills).dtype(view.dtype));
  }
  std::optional<BackendFlags> flags;
  if (recipe.flags && *recipe.flags != BackendFlags::current()) {
    flags = BackendFlags::current();
    recipe.flags->apply();
  }
  const auto restore = c10::make_scope_exit([&] {
    if (flags) flags->apply();
  });
  if (recipe.draw) {
    recipe.draw->repeat(recipe.op, stack);
  } else {
    recipe.op.callBoxed(stack);
  }
  const Tensor& result = stack[recipe.result].toTensor();
  value.held = recipe.in_place ? result.storage() : laid_out(result, value.view);
}

// Makes `targets` available. Each value on the way is made once, and is dropped after its last use
// unless `keeps` is true of it.
template <class Keeps>
void make(c10::ArrayRef<Value*> targets, const Keeps& keeps) {
  c10::SmallVector<Value*, 8> missing;
  ska::flat_hash_map<Value*, int> uses;
  const auto need = [&](Value* value) {
    if (!is_available(*value) && uses[value]++ == 0) missing.push_back(value);
  };
  for (Value* target : targets) need(target);
  for (size_t next = 0; next < missing.size(); ++next) {
    TORCH_INTERNAL_ASSERT(missing[next]->recipe, "abnkit lost a tensor that backward needs");
    for (const auto& input : missing[next]->recipe->inputs) need(input.ref.value.get());
  }
  std::ranges::sort(missing, {}, &Value::serial);
  for (Value* value : missing) {
    c10::SmallVector<Value*, 4> spent;
    for (const auto& input : value->recipe->inputs) {
      const auto found = uses.find(input.ref.value.get());
      if (found != uses.end() && --found->second == 0 && !keeps(*found->first)) {
        spent.push_back(found->first);
      }
    }
    const auto& inputs = value->recipe->inputs;
    remake(*value, !inputs.empty() && std::ranges::count(spent, inputs[0].ref.value.get()));
    for (Value* other : spent) other->drop();
  }
}

inline void make(c10::ArrayRef<Value*> targets) {
  make(targets, [](const Value&) { return false; });
}

}  // namespace abnkit::engine
