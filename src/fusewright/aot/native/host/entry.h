// What the fixed part of the host and the part that is compiled for each model agree on.
#pragma once
#include "dlpack.h"

namespace fw {

using i64 = int64_t;

// One argument of a C shim.
union Slot {
  i64 integer;
  double real;
  void* pointer;
};
using Shim = int32_t (*)(const Slot*);

// These are the functions of model.h.
int load(const i64* table, const Shim* shims, const char* path, int gpu, void** weights);
void unload(void* weights);
int create(void* weights, void** context);
void destroy(void* context);
int bind(void* context, const char* name, const DLTensor* tensor);
int run(void* context, const DLTensor* inputs, size_t count, const DLTensor** outputs, size_t* made, void* stream);
int read(void* context, const DLTensor* output, void* target, void* stream);
const char* error();

}  // namespace fw
