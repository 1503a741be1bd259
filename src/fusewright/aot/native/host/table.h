// A model as table.py packs it: each structure is its fields in order, and each list its length and its items.
#pragma once
#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "entry.h"

namespace fw {

using std::string;
using std::vector;
using Integers = vector<i64>;
// A position among the values of `Table::sizes`.
using Size = i64;
using Sizes = vector<Size>;
constexpr i64 ABSENT = -1;

inline string text(const string& part) { return part; }
inline string text(i64 part) { return std::to_string(part); }
inline string text(const Integers& parts) {
  string joined;
  for (i64 part : parts) joined += (joined.empty() ? "" : ", ") + text(part);
  return "[" + joined + "]";
}
template <class... Parts> [[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error((text(parts) + ...));
}

struct Reader {
  const i64* next;

  template <class... Fields> void operator()(Fields&... fields) { (get(fields), ...); }
  void get(i64& field) { field = *next++; }
  void get(double& field) { memcpy(&field, next++, 8); }
  void get(string& field) {
    field.assign((const char*)(next + 1), *next);
    next += 1 + (field.size() + 7) / 8;
  }
  template <class T> void get(vector<T>& items) {
    items.resize(*next++);
    for (T& item : items) get(item);
  }
  template <class T> void get(T& structure) { structure.read(*this); }
};

#define FW_FIELDS(...) \
  void read(Reader& reader) { reader(__VA_ARGS__); }

struct Operation {
  enum { symbol, constant, add, mul, floordiv, mod, min, max, ceil_log2, exp2 };
  i64 kind, a, b;
  FW_FIELDS(kind, a, b)

  i64 apply(const Integers& values) const {
    if (kind == constant) return a;
    const i64 x = values[a], y = values[b];
    const i64 quotient = (kind == floordiv || kind == mod) && y ? x / y - (x % y && (x < 0) != (y < 0)) : 0;
    switch (kind) {
      case add: return x + y;
      case mul: return x * y;
      case floordiv: return quotient;
      case mod: return y ? x - quotient * y : 0;
      case min: return std::min(x, y);
      case max: return std::max(x, y);
      case ceil_log2: return x > 1 ? 64 - __builtin_clzll(x - 1) : 0;
      case exp2: return i64(1) << (x & 63);
      default: return x;  // a symbol refers to itself
    }
  }
};

struct Dtype {
  string name;
  i64 dlpack_code, bytes, pytorch_code;
  FW_FIELDS(name, dlpack_code, bytes, pytorch_code)
};

struct Shape {
  Dtype dtype;
  i64 device;
  Sizes sizes, strides;
  FW_FIELDS(dtype, device, sizes, strides)
};

// A tensor on a memory. An output without a memory is the int `offset`.
struct View {
  Shape shape;
  i64 memory, conj, neg;
  Size offset;
  FW_FIELDS(shape, memory, conj, neg, offset)
};

struct DeviceEntry {
  enum { cpu, cuda, other };
  i64 kind, dlpack_type, pytorch_type, index;
  string architecture;
  vector<string> features;
  i64 runner, work_for_a_thread;
  FW_FIELDS(kind, dlpack_type, pytorch_type, index, architecture, features, runner, work_for_a_thread)
};

struct Binary {
  i64 device;
  string function, digest, code;
  FW_FIELDS(device, function, digest, code)
};

// These three are the records of fusion/geometry.py, which explains their fields.
struct TensorMap {
  i64 pointer;
  Size offset, width, height, batches, stride, batch_stride, box_width, box_height, swizzled;
  FW_FIELDS(pointer, offset, width, height, batches, stride, batch_stride, box_width, box_height, swizzled)
};

struct Grid {
  Size blocks;
  i64 threads, cluster;
  Size shared_bytes;
  i64 carve_out, starts_early;
  vector<TensorMap> maps;
  FW_FIELDS(blocks, threads, cluster, shared_bytes, carve_out, starts_early, maps)
};

struct Tasks {
  Size tasks, work, workspace_bytes;
  FW_FIELDS(tasks, work, workspace_bytes)
};

struct Launch {
  i64 binary;
  Integers pointers;  // among the step's memories, or absent for the scratch
  Sizes values;
  Grid grid;    // on CUDA
  Tasks tasks;  // on the CPU
  Size scratch;
  FW_FIELDS(binary, pointers, values, grid, tasks, scratch)
};

struct Variant {
  Sizes conditions;
  vector<Launch> launches;
  FW_FIELDS(conditions, launches)
};

struct Argument {
  // `narrow` is an int32 and `result` the address of one, both for shims only. `number` is a tensor made of a scalar.
  enum { none, truth, narrow, integer, real, complex, text, tensor, item, list, device, gpu, number, result };
  i64 kind;
  Size size;
  double real_part, imaginary_part;
  string characters;
  vector<View> view;  // one, or none
  vector<Argument> items;
  FW_FIELDS(kind, size, real_part, imaginary_part, characters, view, items)
};

struct Promise {
  i64 result, memory, exact, conj;
  FW_FIELDS(result, memory, exact, conj)
};

// A symbol takes its value from a result.
struct Binding {
  enum { number, size, stride, offset };
  Size symbol;
  i64 result, kind, dim;
  Size start;
  FW_FIELDS(symbol, result, kind, dim, start)
};

struct Call {
  string op, overload, source;
  i64 shim;
  vector<Argument> arguments;
  Integers shim_results;  // whether each is a tensor
  vector<Binding> bindings;
  vector<Promise> promises;
  FW_FIELDS(op, overload, source, shim, arguments, shim_results, bindings, promises)
};

struct Step {
  i64 device, kernel, call;
  Integers memories, dead;  // those that it needs, and those that nothing needs after it
  FW_FIELDS(device, kernel, call, memories, dead)
};

struct Pair {
  i64 key, value;
  FW_FIELDS(key, value)
};

struct Stage {
  vector<Pair> arenas, offsets;  // sizes by device, and by memory
  vector<Step> steps;
  FW_FIELDS(arenas, offsets, steps)
};

struct Program {
  Sizes conditions;
  vector<Shape> memories;
  Integers inputs;
  vector<Pair> state;  // memories by position in `Table::state`
  vector<Stage> stages;
  vector<View> outputs;
  FW_FIELDS(conditions, memories, inputs, state, stages, outputs)
};

struct Input {
  string name;
  Shape shape;
  i64 written;
  Size value;  // absent for a tensor
  FW_FIELDS(name, shape, written, value)
};

struct Symbol {
  Size size;
  i64 input, dim, scale, shift, low, high;
  string range;
  FW_FIELDS(size, input, dim, scale, shift, low, high, range)
};

struct State {
  vector<string> names;
  Shape shape;
  i64 written, position, bytes, crc;  // of its data in the .fw file
  FW_FIELDS(names, shape, written, position, bytes, crc)
};

struct Table {
  vector<DeviceEntry> devices;
  vector<Binary> binaries;
  vector<vector<Variant>> kernels;
  vector<Input> inputs;
  vector<Symbol> symbols;
  Sizes conditions;
  vector<State> state;
  vector<Program> programs;
  vector<Call> calls;
  vector<Operation> sizes;
  FW_FIELDS(devices, binaries, kernels, inputs, symbols, conditions, state, programs, calls, sizes)
};

}  // namespace fw
