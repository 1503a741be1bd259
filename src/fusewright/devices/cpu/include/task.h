// What the runner and a kernel agree on.
#pragma once

namespace fw {

using i64 = long long;
using u64 = unsigned long long;

// In the order of FAILURES in launcher.py.
enum Status { ok, index_error, index_runtime_error, zero_division, out_of_memory };

// One thread's share of a launch.
struct Task {
  char* const* pointers;
  const i64* values;
  i64 begin, end;
  char* workspace;  // private, uninitialised, aligned to a cache line
  i64 bad_index, bad_size;
};

}  // namespace fw
