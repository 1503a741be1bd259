// What the product templates share.
#ifndef FW_PRODUCT_CUH
#define FW_PRODUCT_CUH

#include "body.cuh"

namespace fw {

// The loads that may be issued before the previous kernel ends, and the others.
struct Early {};
struct Late {};
// Prefetches in place of the early loads, for when the previous kernel may be writing what they read.
struct Ahead {};

// The value, by way of a shuffle. The compiler then keeps it in a register, and does not compute it again in a loop.
template <class T> FW_INLINE T kept(T x) { return shuffle(x, threadIdx.x % 32); }

template <int N, class T> FW_INLINE Pack<T, N> stream(const T* from) {
  return load_streaming(reinterpret_cast<const Pack<T, N>*>(from));
}

}  // namespace fw

#endif
