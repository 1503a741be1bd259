// What the product templates share.
#ifndef FW_PRODUCT_CUH
#define FW_PRODUCT_CUH

#include "body.cuh"

namespace fw {

// The loads that may be issued before the previous kernel ends, and the others.
struct Early {};
struct Late {};

template <int N, class T> FW_INLINE Pack<T, N> stream(const T* from) {
  return load_streaming(reinterpret_cast<const Pack<T, N>*>(from));
}

}  // namespace fw

#endif
