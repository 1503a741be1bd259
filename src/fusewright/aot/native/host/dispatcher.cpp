#include "dispatcher.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace fw {

static c10::IValue boxed(const Value& value, c10::TypePtr type) {
  if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  switch (value.kind) {
    case Argument::truth: return value.integer != 0;
    case Argument::integer: return value.integer;
    case Argument::real: return value.real;
    case Argument::complex: return c10::complex<double>(value.real, value.argument->imaginary_part);
    case Argument::text: return value.argument->characters;
    case Argument::device: return c10::Device(c10::DeviceType(value.items[0].integer), value.items[1].integer);
    case Argument::number: return at::native::wrapped_scalar_tensor(boxed(value.items[0], type).toScalar());
    case Argument::tensor: {
      const at::Tensor& tensor = *(at::Tensor*)value.tensor.get();
      tensor._set_conj(value.argument->view[0].conj);
      tensor._set_neg(value.argument->view[0].neg);
      return tensor;
    }
    case Argument::list: {
      const c10::TypePtr element = type->expectRef<c10::ListType>().getElementType();
      c10::impl::GenericList list(element);
      for (const Value& item : value.items) list.push_back(boxed(item, element));
      return list;
    }
    default: return {};
  }
}

static void flatten(const c10::IValue& value, vector<Result>& results) {
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) flatten(item, results);
  } else if (value.isTensor() && value.toTensor().defined()) {
    results.push_back({std::make_shared<at::Tensor>(value.toTensor())});
  } else {
    results.push_back({nullptr, value.isBool() ? value.toBool() : value.isInt() ? value.toInt() : 0});
  }
}

std::shared_ptr<void> find_op(const Call& call) {
  if (auto found = c10::Dispatcher::singleton().findSchema({call.op, call.overload}))
    return std::make_shared<c10::OperatorHandle>(*found);
  fail("The model calls the op ", call.op, ", which is not registered. Load the library that defines it first.");
}

vector<Result> dispatch(void* handle, const Call& call, const vector<Value>& arguments) try {
  const auto& op = *(c10::OperatorHandle*)handle;
  const auto& parameters = op.schema().arguments();
  if (parameters.size() != arguments.size()) fail(call.op, " has other parameters than when the model was exported.");
  torch::jit::Stack stack;
  for (size_t at = 0; at < arguments.size(); at++) stack.push_back(boxed(arguments[at], parameters[at].type()));
  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  op.callBoxed(stack);
  vector<Result> results;
  for (const c10::IValue& value : stack) flatten(value, results);
  for (const Promise& promise : call.promises) {
    // The memory must hold what the promised lazy conjugation implies.
    auto* tensor = promise.result < i64(results.size()) ? (at::Tensor*)results[promise.result].tensor.get() : nullptr;
    if (tensor && tensor->is_conj() != bool(promise.conj)) {
      *tensor = tensor->clone();
      if (promise.conj) tensor->conj_physical_();
    }
  }
  return results;
} catch (const c10::Error& error) {
  fail(call.op, " failed (", call.source, "): ", error.what_without_backtrace());
}

}  // namespace fw
