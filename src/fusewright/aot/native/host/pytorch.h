// Tensors of PyTorch, through its stable C interface. The references are weak: most models are linked without it.
#pragma once
#include <list>

#include "device.h"
#include "dispatcher.h"

#define FW_WEAK extern "C" __attribute__((weak, visibility("default")))
FW_WEAK int32_t aoti_torch_create_tensor_from_blob(void* data, int64_t rank, const int64_t* sizes,
                                                   const int64_t* strides, int64_t offset, int32_t dtype, int32_t type,
                                                   int32_t index, void**);
FW_WEAK int32_t aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                         int32_t type, int32_t index, void**);
FW_WEAK int32_t aoti_torch_delete_tensor_object(void*);
FW_WEAK int32_t aoti_torch_copy_(void* target, void* source, int32_t non_blocking);
FW_WEAK int32_t aoti_torch_is_defined(void*, bool*);
FW_WEAK int32_t aoti_torch_get_data_ptr(void*, void**);
FW_WEAK int32_t aoti_torch_get_dim(void*, int64_t*);
FW_WEAK int32_t aoti_torch_get_sizes(void*, int64_t**);
FW_WEAK int32_t aoti_torch_get_strides(void*, int64_t**);
FW_WEAK int32_t aoti_torch_get_storage_offset(void*, int64_t*);
FW_WEAK int32_t aoti_torch_get_dtype(void*, int32_t*);
FW_WEAK int32_t aoti_torch_get_device_type(void*, int32_t*);
FW_WEAK int32_t aoti_torch_item_int64(void*, int64_t*);
FW_WEAK int32_t aoti_torch_item_float64(void*, double*);
FW_WEAK int32_t aoti_torch_dtype_uint8();
FW_WEAK int32_t aoti_torch_device_type_cpu();
FW_WEAK int32_t aoti_torch_create_cuda_stream_guard(void* stream, int32_t index, void**);
FW_WEAK int32_t aoti_torch_delete_cuda_stream_guard(void*);
FW_WEAK const char* torch_exception_get_what_without_backtrace();

namespace fw {

inline void check(int32_t status, const string& what = "A call of PyTorch") {
  // Older versions only print the cause.
  const auto cause = torch_exception_get_what_without_backtrace;
  if (status) fail(what, " failed with status ", status, ". ", cause ? cause() : "See the standard error stream.");
}

template <class T> T get(int32_t (*getter)(void*, T*), const Tensor& tensor) {
  T value;
  check(getter(tensor.get(), &value));
  return value;
}

inline Integers get(int32_t (*getter)(void*, i64**), const Tensor& tensor) {
  const i64* first = get<i64*>(getter, tensor);
  return Integers(first, first + get(aoti_torch_get_dim, tensor));
}

inline Tensor owned(void* handle) { return Tensor(handle, aoti_torch_delete_tensor_object); }
inline Pointer memory_of(const Tensor& tensor) { return Pointer(tensor, (char*)get(aoti_torch_get_data_ptr, tensor)); }

inline Tensor tensor_on(const char* address, const Extent& extent, i64 dtype, i64 type, i64 index) {
  void* handle;
  check(aoti_torch_create_tensor_from_blob((void*)address, extent.sizes.size(), extent.sizes.data(),
                                           extent.strides.data(), 0, dtype, type, index, &handle));
  return owned(handle);
}

inline std::shared_ptr<void> on_stream(void* stream, i64 gpu) {
  void* guard;
  check(aoti_torch_create_cuda_stream_guard(stream, gpu, &guard));
  return std::shared_ptr<void>(guard, aoti_torch_delete_cuda_stream_guard);
}

// A device that only PyTorch knows.
class Foreign : public Device {
 public:
  explicit Foreign(const DeviceEntry& entry) : type(entry.pytorch_type) { index = entry.index; }

  Pointer allocate(i64 bytes) override {
    const i64 size = std::max<i64>(bytes, 1), stride = 1;
    void* handle;
    check(aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(), type, index, &handle));
    return memory_of(owned(handle));
  }
  void copy(char* target, const char* source, i64 bytes, void*) override { move(target, true, source, true, bytes); }
  void upload(char* target, const char* source, i64 bytes, void*) override { move(target, true, source, false, bytes); }
  void download(char* target, const char* source, i64 bytes, void*) override {
    move(target, false, source, true, bytes);
  }

 private:
  void move(char* target, bool to_device, const char* source, bool from_device, i64 bytes) {
    const auto flat = [&](const char* address, bool on_device) {
      const i64 where = on_device ? type : aoti_torch_device_type_cpu();
      return tensor_on(address, {{bytes}, {1}, 1}, aoti_torch_dtype_uint8(), where, on_device ? index : -1);
    };
    check(aoti_torch_copy_(flat(target, to_device).get(), flat(source, from_device).get(), false));
  }

  i64 type;
};

class ShimCall {
 public:
  explicit ShimCall(const Call& call) : call(call), returned(call.shim_results.size()) {}

  vector<Result> operator()(Shim shim, const vector<Value>& arguments) {
    vector<Slot> slots;
    for (const Value& argument : arguments) slots.push_back(slot(argument));
    check(shim(slots.data()), call.op + " (" + call.source + ")");
    vector<Result> results(returned.size());
    for (size_t at = 0; at < results.size(); at++) {
      if (!call.shim_results[at]) results[at].number = returned[at].integer;
      else if (returned[at].pointer) results[at].tensor = owned(returned[at].pointer);
      if (results[at].tensor && !get(aoti_torch_is_defined, results[at].tensor)) results[at].tensor = nullptr;
    }
    return results;
  }

 private:
  Slot slot(const Value& value) {
    Slot made{value.integer};
    if (value.kind == Argument::real) made.real = value.real;
    if (value.kind == Argument::none || value.kind == Argument::tensor) made.pointer = value.tensor.get();
    if (value.kind == Argument::text) made.pointer = (void*)value.argument->characters.c_str();
    if (value.kind == Argument::result) made.pointer = &returned[value.integer];
    if (value.kind == Argument::list) {
      char* next = (char*)(made.pointer = arrays.emplace_back(value.items.size() + 1).data());
      for (const Value& item : value.items) {
        const Slot element = slot(item);
        const size_t width = item.kind == Argument::narrow ? 4 : 8;
        next = (char*)memcpy(next, &element, width) + width;
      }
    }
    return made;
  }

  const Call& call;
  vector<Slot> returned;
  std::list<vector<Slot>> arrays;
};

}  // namespace fw
