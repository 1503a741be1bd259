// Calls by name. dispatcher.cpp is slow to compile, and is linked only to a model that makes such a call.
#pragma once
#include <memory>

#include "table.h"

namespace fw {

// An AtenTensorHandle, which is the address of an at::Tensor.
using Tensor = std::shared_ptr<void>;

// An argument at known sizes.
struct Value {
  i64 kind, integer;
  double real;
  const Argument* argument;
  Tensor tensor;
  vector<Value> items;
};

struct Result {
  Tensor tensor;
  i64 number;
};

__attribute__((weak)) std::shared_ptr<void> find_op(const Call& call);
__attribute__((weak)) vector<Result> dispatch(void* op, const Call& call, const vector<Value>& arguments);

}  // namespace fw
