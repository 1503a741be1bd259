/* A shim for `aot_tests::shift` on contiguous CPU matrices. With the label "lie" its result has the wrong strides. */
#include <stdint.h>
#include <string.h>

int32_t aoti_torch_get_sizes(void*, int64_t**), aoti_torch_get_data_ptr(void*, void**), aoti_torch_dtype_float32(void);
int32_t aoti_torch_empty_strided(int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t, void**);

int32_t shift_in_c(void* x, double by, const int64_t* dims, int64_t dim_count, const char* label, void** result) {
  int64_t* sizes;
  float *source, *target;
  aoti_torch_get_sizes(x, &sizes);
  const int64_t rows[] = {sizes[1], 1}, columns[] = {1, sizes[0]};
  if (aoti_torch_empty_strided(2, sizes, strcmp(label, "lie") ? rows : columns, aoti_torch_dtype_float32(), 0, -1,
                               result))
    return 1;
  aoti_torch_get_data_ptr(x, (void**)&source);
  aoti_torch_get_data_ptr(*result, (void**)&target);
  for (int64_t at = 0; at < sizes[0] * sizes[1]; at++) target[at] = source[at] + by * dim_count * strlen(label);
  return 0;
}
