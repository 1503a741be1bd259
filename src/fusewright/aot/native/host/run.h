// One run of a program: its stages, their launches and their fallbacks.
#pragma once
#include <deque>

#include "weights.h"

namespace fw {

class Run {
 public:
  vector<Pointer> memories;

  Run(const Weights& weights, const Program& program, Values& values, std::deque<Pool>& pools, void* stream)
      : memories(program.memories.size()), weights(weights), table(weights.table), program(program), values(values),
        pools(pools), stream(stream) {}

  void execute() {
    const auto guard = weights.gpu && !table.calls.empty() ? on_stream(stream, weights.gpu->index) : nullptr;
    for (const Stage& stage : program.stages) {
      vector<Pointer> arenas(pools.size());
      for (const auto [device, bytes] : stage.arenas) arenas[device] = pools[device].take(values[bytes]);
      for (const auto [memory, offset] : stage.offsets)
        memories[memory] = moved(arenas[program.memories[memory].device], values[offset]);
      for (const Step& step : stage.steps) {
        for (i64 memory : step.memories) address(memory);
        if (step.kernel != ABSENT) launch(step);
        else call(table.calls[step.call], weights.ops[step.call].get());
        for (i64 memory : step.dead) memories[memory] = nullptr;
      }
    }
  }

  char* address(const View& view) { return address(view.memory) + values[view.offset] * view.shape.dtype.bytes; }

 private:
  char* address(i64 memory) {
    const Shape& shape = program.memories[memory];
    if (!memories[memory]) memories[memory] = pools[shape.device].take(values[shape].bytes());
    return memories[memory].get();
  }

  void launch(const Step& step) {
    const vector<Variant>& variants = table.kernels[step.kernel];
    const auto variant =
        std::find_if(variants.begin(), variants.end(), [&](auto& v) { return values.meet(v.conditions); });
    if (variant == variants.end()) fail("The model has no kernel for these sizes. Export it with narrower ranges.");
    i64 bytes = 0;
    for (const Launch& launch : variant->launches) bytes = std::max(bytes, values[launch.scratch]);
    const Pointer scratch = bytes ? pools[step.device].take(bytes) : nullptr;
    for (const Launch& launch : variant->launches) {
      BoundLaunch bound{launch, values, weights.functions[launch.binary], launch.pointers, last_launched == step.device};
      for (i64& at : bound.pointers) at = i64(at == ABSENT ? scratch.get() : memories[step.memories[at]].get());
      if (weights.devices[step.device]->launch(bound, stream)) last_launched = step.device;
    }
  }

  Tensor tensor(const char* address, const Shape& shape) const {
    const i64 type = table.devices[shape.device].pytorch_type, index = weights.devices[shape.device]->index;
    return tensor_on(address, values[shape], shape.dtype.pytorch_code, type, index);
  }

  Value evaluate(const Argument& argument) {
    Value value{argument.kind, values[argument.size], argument.real_part + values[argument.size], &argument};
    if (!value.integer) value.real = argument.real_part;  // adding 0 would lose the sign of a zero
    if (argument.kind == Argument::gpu) value.kind = Argument::narrow, value.integer = weights.gpu->index;
    for (const View& view : argument.view) value.tensor = tensor(address(view), view.shape);
    for (const Argument& item : argument.items) value.items.push_back(evaluate(item));
    if (argument.kind != Argument::item) return value;
    Value item = value.items[0];  // it gives the kind
    if (item.kind == Argument::real) item.real = get(aoti_torch_item_float64, value.tensor);
    else item.integer = get(aoti_torch_item_int64, value.tensor);
    return item;
  }

  void call(const Call& call, void* op) {
    last_launched = ABSENT;
    vector<Value> arguments;
    for (const Argument& argument : call.arguments) arguments.push_back(evaluate(argument));
    const vector<Result> results =
        op ? dispatch(op, call, arguments) : ShimCall(call)(weights.shims[call.shim], arguments);
    const auto result = [&](size_t at) {
      if (at >= results.size() || !results[at].tensor) mismatch(call, "no tensor as result " + text(at), "one");
      return results[at].tensor;
    };
    for (const Binding& binding : call.bindings) {
      const i64 at = binding.result;
      i64& value = values.values[binding.symbol];
      if (binding.kind == Binding::number) value = results.at(at).number;
      if (binding.kind == Binding::size) value = get(aoti_torch_get_sizes, result(at)).at(binding.dim);
      if (binding.kind == Binding::stride) value = get(aoti_torch_get_strides, result(at)).at(binding.dim);
      if (binding.kind == Binding::offset)
        value = get(aoti_torch_get_storage_offset, result(at)) + values[binding.start];
    }
    if (!call.bindings.empty()) values.update(table);
    for (const Promise& promise : call.promises) conform(call, promise, result(promise.result));
  }

  // Makes a result what the kernels after it assume that it is.
  void conform(const Call& call, const Promise& promise, const Tensor& result) {
    const Shape& shape = program.memories[promise.memory];
    const Extent extent = values[shape];
    const Integers sizes = get(aoti_torch_get_sizes, result), strides = get(aoti_torch_get_strides, result);
    if (sizes != extent.sizes) mismatch(call, "sizes " + text(sizes), text(extent.sizes));
    if (get(aoti_torch_get_dtype, result) != shape.dtype.pytorch_code)
      mismatch(call, "another dtype", shape.dtype.name);
    if (get(aoti_torch_get_device_type, result) != table.devices[shape.device].pytorch_type)
      mismatch(call, "a tensor on one device", "another");
    if (!extent.bytes()) return;
    const Pointer memory = memory_of(result);
    const i64 skew = i64(memory.get()) % 16;
    if (extent.lies_like(strides) && !skew) memories[promise.memory] = memory;
    else if (!promise.exact) check(aoti_torch_copy_(tensor(address(promise.memory), shape).get(), result.get(), false));
    else if (skew) mismatch(call, "a tensor with an alignment offset of " + text(skew) + " bytes", "16-byte alignment");
    else mismatch(call, "strides " + text(strides), text(extent.strides));
  }

  [[noreturn]] static void mismatch(const Call& call, const string& got, const string& promised) {
    fail(call.op, " returned ", got, ", but its fake kernel promised ", promised, " (", call.source, ").");
  }

  const Weights& weights;
  const Table& table;
  const Program& program;
  Values& values;
  std::deque<Pool>& pools;
  void* stream;
  i64 last_launched = ABSENT;  // the device of the last step, if that was a kernel
};

}  // namespace fw
