// A context, which checks what the caller gives it, and the functions of entry.h. None of them throws.
#include "run.h"

namespace fw {
namespace {

char* address_of(const DLTensor& tensor) { return (char*)tensor.data + tensor.byte_offset; }

Extent extent_of(const DLTensor& tensor) {
  Extent extent{{tensor.shape, tensor.shape + tensor.ndim}, Integers(tensor.ndim), tensor.dtype.bits / 8};
  i64 dense = 1;
  for (int dim = tensor.ndim; dim--; dense *= tensor.shape[dim])
    extent.strides[dim] = tensor.strides ? tensor.strides[dim] : dense;
  return extent;
}

bool is_on_cpu(const DLTensor& x) { return x.device.device_type == kDLCPU || x.device.device_type == kDLCUDAHost; }

void check_kind(const string& name, const Shape& shape, const DLTensor& x) {
  if (x.dtype.code != shape.dtype.dlpack_code || x.dtype.bits != 8 * shape.dtype.bytes || x.dtype.lanes != 1)
    fail(name, " must have the dtype ", shape.dtype.name, ".");
  if (x.ndim != i64(shape.sizes.size()))
    fail(name, " has rank ", x.ndim, ", where the export needs ", shape.sizes.size(), ".");
  if (x.ndim && !x.shape) fail(name, " has no shape.");
}

i64 integer_in(const Input& input, const DLTensor& x) {
  if (!is_on_cpu(x) || !x.data) fail(input.name, " is an int, so it must be on the CPU.");
  return *(const i64*)address_of(x);
}

class Context {
 public:
  explicit Context(std::shared_ptr<Weights> shared)
      : weights(shared), table(shared->table), values(table), state(table.state.size()) {
    for (const auto& device : weights->devices) pools.emplace_back(*device);
  }

  void bind(const string& name, const DLTensor* tensor) {
    const auto has_name = [&](const State& x) { return std::count(x.names.begin(), x.names.end(), name); };
    const auto entry = std::find_if(table.state.begin(), table.state.end(), has_name);
    if (entry == table.state.end()) fail("The model has no weight or buffer named ", name, ".");
    if (tensor) {
      check_kind(name, entry->shape, *tensor);
      check_layout(name, entry->shape, *tensor);
      if (!is_usable(entry->shape, *tensor)) fail(name, " must be on the model's device, and aligned to 16 bytes.");
    }
    state[entry - table.state.begin()] = tensor ? borrowed(address_of(*tensor)) : nullptr;
  }

  const vector<DLTensor>& run(const DLTensor* inputs, size_t count, void* stream) {
    const auto entered = weights->enter();
    const Program& program = choose(inputs, count);
    Run run(*weights, program, values, pools, stream);
    for (size_t at = 0; at < count; at++)
      if (program.inputs[at] != ABSENT) run.memories[program.inputs[at]] = input(table.inputs[at], inputs[at], stream);
    for (const auto [position, memory] : program.state) run.memories[memory] = buffer(position, stream);
    refuse_overlap(program, inputs);
    run.execute();

    vector<Output> made;
    for (const View& view : program.outputs) made.push_back(output(run, view));
    outputs.swap(made);
    described.clear();
    for (Output& output : outputs) {
      described.push_back(output.tensor);
      described.back().shape = output.extent.sizes.data();
      described.back().strides = output.extent.strides.data();
    }
    return described;
  }

  void read(const DLTensor& tensor, char* target, void* stream) const {
    const auto entered = weights->enter();
    const Extent extent = extent_of(tensor);
    size_t device = 0;
    while (device < table.devices.size() && table.devices[device].dlpack_type != tensor.device.device_type) device++;
    if (device == table.devices.size()) fail("The tensor is on none of the model's devices.");
    string span(extent.bytes(), 0);
    weights->devices[device]->download(span.data(), address_of(tensor), span.size(), stream);
    if (!span.empty()) gather(extent, 0, span.data(), target);
  }

 private:
  struct Output {
    DLTensor tensor;
    Extent extent;
    Pointer memory;
  };

  static void gather(const Extent& extent, size_t dim, const char* source, char*& target) {
    const bool is_run = dim + 1 == extent.sizes.size() && extent.strides[dim] == 1;
    if (is_run || dim == extent.sizes.size()) {
      target = std::copy_n(source, extent.width * (is_run ? extent.sizes[dim] : 1), target);
    } else {
      for (i64 at = 0; at < extent.sizes[dim]; at++)
        gather(extent, dim + 1, source + at * extent.strides[dim] * extent.width, target);
    }
  }

  const Program& choose(const DLTensor* inputs, size_t count) {
    if (count != table.inputs.size() || (count && !inputs))
      fail("The model takes ", table.inputs.size(), " inputs, and was given ", inputs ? count : 0, ".");
    for (size_t at = 0; at < count; at++) check_kind(table.inputs[at].name, table.inputs[at].shape, inputs[at]);
    bool changed = false;
    Integers found;
    for (const Symbol& symbol : table.symbols) {
      const Input& input = table.inputs[symbol.input];
      const i64 size =
          symbol.dim == ABSENT ? integer_in(input, inputs[symbol.input]) : inputs[symbol.input].shape[symbol.dim];
      const i64 value = (size - symbol.shift) / symbol.scale;
      if (value * symbol.scale + symbol.shift != size || value < symbol.low || value > symbol.high)
        fail(symbol.dim == ABSENT ? "" : "Dimension " + text(symbol.dim) + " of ", input.name, " is ", size,
             ", which is outside the exported range, ", symbol.range, ".");
      changed |= values[symbol.size] != value;
      found.push_back(value);
    }
    // Symbols are set only once all are known to be right, so that the values always agree with them.
    if (changed) {
      for (size_t at = 0; at < found.size(); at++) values.values[table.symbols[at].size] = found[at];
      values.update(table);
    }
    for (size_t at = 0; at < count; at++) {
      const Input& input = table.inputs[at];
      check_layout(input.name, input.shape, inputs[at]);
      if (input.value != ABSENT && integer_in(input, inputs[at]) != values[input.value])
        fail(input.name, " must be ", values[input.value], ".");
    }
    for (const Program& program : table.programs)
      if (values.meet(table.conditions) && values.meet(program.conditions)) return program;
    fail("The inputs' sizes are outside the exported range: the model was traced for others.");
  }

  void check_layout(const string& name, const Shape& shape, const DLTensor& tensor) const {
    const Extent given = extent_of(tensor), needed = values[shape];
    if (given.sizes != needed.sizes)
      fail(name, " has sizes ", given.sizes, ", where the export needs ", needed.sizes, ".");
    if (!needed.lies_like(given.strides))
      fail(name, " has strides ", given.strides, ", where the export needs ", needed.strides, ".");
    if (!tensor.data && needed.bytes()) fail(name, " has no data.");
  }

  DLDevice device_of(const Shape& shape) const {
    const i64 index = std::max<i64>(weights->devices[shape.device]->index, 0);
    return {DLDeviceType(table.devices[shape.device].dlpack_type), int32_t(index)};
  }

  bool is_on_device(const Shape& shape, const DLTensor& x) const {
    const DLDevice device = device_of(shape);
    if (device.device_type == kDLCPU) return is_on_cpu(x);
    return x.device.device_type == device.device_type && x.device.device_id == device.device_id;
  }

  bool is_usable(const Shape& shape, const DLTensor& x) const {
    return is_on_device(shape, x) && i64(address_of(x)) % 16 == 0;
  }

  Pointer input(const Input& input, const DLTensor& x, void* stream) {
    const Shape& shape = input.shape;
    if (is_usable(shape, x)) return borrowed(address_of(x));
    if (input.written) fail(input.name, " is written to, so it must be on the model's device and aligned to 16 bytes.");
    const i64 bytes = values[shape].bytes();
    const Pointer copy = pools[shape.device].take(bytes);
    Device& device = *weights->devices[shape.device];
    if (is_on_device(shape, x)) device.copy(copy.get(), address_of(x), bytes, stream);
    else if (is_on_cpu(x)) device.upload(copy.get(), address_of(x), bytes, stream);
    else fail(input.name, " is on another device than the model.");
    return copy;
  }

  const Pointer& buffer(i64 position, void* stream) {
    const State& entry = table.state[position];
    const Pointer& exported = weights->state[position];
    if (state[position] || !entry.bytes) return state[position];
    if (!exported) fail(entry.names[0], " is not bound, and no file of weights was loaded.");
    if (!entry.written) return exported;
    Device& device = *weights->devices[entry.shape.device];
    const Pointer own = device.allocate(entry.bytes);
    device.copy(own.get(), exported.get(), entry.bytes, stream);
    return state[position] = own;
  }

  void refuse_overlap(const Program& program, const DLTensor* inputs) const {
    for (size_t at = 0; at < table.inputs.size(); at++) {
      const Input& input = table.inputs[at];
      const char *start = address_of(inputs[at]), *end = start + values[input.shape].bytes();
      const auto refuse = [&](const string& other, const char* address, i64 bytes) {
        if (std::max(start, address) < std::min(end, address + bytes))
          fail(input.name, " shares its memory with ", other, ", which the model writes to.");
      };
      for (size_t other = 0; other < table.inputs.size(); other++)
        if (other != at && table.inputs[other].written)
          refuse(table.inputs[other].name, address_of(inputs[other]), values[table.inputs[other].shape].bytes());
      for (const auto [position, memory] : program.state)
        if (const State& entry = table.state[position]; entry.written)
          refuse(entry.names[0], state[position].get(), entry.bytes);
    }
  }

  Output output(Run& run, const View& view) {
    const Shape& shape = view.shape;
    const DLDataType dtype{uint8_t(shape.dtype.dlpack_code), uint8_t(8 * shape.dtype.bytes), 1};
    Output made{{nullptr, device_of(shape), int32_t(shape.sizes.size()), dtype}, values[shape]};
    if (view.memory == ABSENT) {
      const auto number = std::make_shared<i64>(values[view.offset]);
      made.memory = Pointer(number, (char*)(made.tensor.data = number.get()));
      return made;
    }
    made.tensor.data = run.address(view);
    made.memory = run.memories[view.memory];
    // A view of an input, which was itself an output, keeps that memory from the pool.
    for (const Output& old : outputs)
      if (!made.memory.use_count() && size_t(made.memory.get() - address_of(old.tensor)) < size_t(old.extent.bytes()))
        made.memory = old.memory;
    return made;
  }

  // Each of these may refer to those before it, and so is destroyed sooner.
  const std::shared_ptr<Weights> weights;
  const Table& table;
  Values values;
  std::deque<Pool> pools;
  vector<Pointer> state;
  vector<Output> outputs;
  vector<DLTensor> described;
};

thread_local string last_error;

template <class Work> int reporting(bool has_arguments, Work work) try {
  if (!has_arguments) fail("An argument that is needed is NULL.");
  work();
  return 0;
} catch (const std::exception& error) {
  last_error = error.what();
  return 1;
}

using Shared = std::shared_ptr<Weights>;

}  // namespace

int load(const i64* table, const Shim* shims, const char* path, int gpu, void** weights) {
  return reporting(weights, [&] { *weights = new Shared(std::make_shared<Weights>(table, shims, path, gpu)); });
}

void unload(void* weights) { delete (Shared*)weights; }

int create(void* weights, void** context) {
  return reporting(weights && context, [&] { *context = new Context(*(Shared*)weights); });
}

void destroy(void* context) { delete (Context*)context; }

int bind(void* context, const char* name, const DLTensor* tensor) {
  return reporting(context && name, [&] { ((Context*)context)->bind(name, tensor); });
}

int run(void* context, const DLTensor* inputs, size_t count, const DLTensor** outputs, size_t* made, void* stream) {
  return reporting(context, [&] {
    const vector<DLTensor>& results = ((Context*)context)->run(inputs, count, stream);
    if (outputs) *outputs = results.data();
    if (made) *made = results.size();
  });
}

int read(void* context, const DLTensor* output, void* target, void* stream) {
  return reporting(context && output && target, [&] { ((Context*)context)->read(*output, (char*)target, stream); });
}

const char* error() { return last_error.c_str(); }

}  // namespace fw
