/* Runs an exported text encoder, such as BERT, on the CPU or on a GPU, with neither Python nor PyTorch.
 *
 *   fusewright export model.pt2 -o model.fw --native
 *   cc encode.c -I. -L. -lmodel -Wl,-rpath,. -o encode
 *   ./encode model.fw BATCH LENGTH [CALLS [RESULTS]]
 *
 * The model takes one tensor of token ids. The file RESULTS gets the elements of its outputs, one after another. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

enum { WARM_UP_CALLS = 3 };

static void require(int holds, const char* message) {
  if (holds) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(int status) { require(status == 0, status ? model_error() : ""); }

static double milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

/* A copy of an output in CPU memory. This waits for the GPU, if there is one. */
static void* fetch(model_context* context, const DLTensor* output, size_t* bytes) {
  *bytes = output->dtype.bits / 8;
  for (int dim = 0; dim < output->ndim; dim++) *bytes *= output->shape[dim];
  void* elements = malloc(*bytes + 1);
  check(model_read(context, output, elements, NULL));
  return elements;
}

int main(int argc, char** argv) {
  require(argc >= 4 && argc <= 6, "usage: encode MODEL.fw BATCH LENGTH [CALLS [RESULTS]]");
  int64_t shape[2] = {atoi(argv[2]), atoi(argv[3])};
  const int calls = argc > 4 ? atoi(argv[4]) : 1;
  require(shape[0] > 0 && shape[1] > 0 && calls > 0, "BATCH, LENGTH and CALLS must be positive");

  model_weights* weights;
  model_context* context;
  check(model_load(argv[1], 0, &weights));
  check(model_create(weights, &context));

  int64_t* tokens = calloc(shape[0] * shape[1], sizeof *tokens);
  require(tokens != NULL, "out of memory");
  for (int64_t at = 0; at < shape[0] * shape[1]; at++) tokens[at] = at % 100;
  const DLTensor input = {.data = tokens, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLInt, 64, 1}, .shape = shape};

  const DLTensor* outputs;
  size_t count, bytes;
  double start = 0;
  for (int call = -WARM_UP_CALLS; call < calls; call++) {
    if (call == 0) {
      free(fetch(context, &outputs[count - 1], &bytes));
      start = milliseconds();
    }
    check(model_run(context, &input, 1, &outputs, &count, NULL));
  }
  free(fetch(context, &outputs[count - 1], &bytes));
  printf("%zu outputs, in %.4f ms a call\n", count, (milliseconds() - start) / calls);

  if (argc > 5) {
    FILE* file = fopen(argv[5], "wb");
    require(file != NULL, "RESULTS could not be opened");
    for (size_t at = 0; at < count; at++) {
      void* elements = fetch(context, &outputs[at], &bytes);
      require(fwrite(elements, 1, bytes, file) == bytes, "RESULTS could not be written");
      free(elements);
    }
    require(fclose(file) == 0, "RESULTS could not be written");
  }
  free(tokens);
  model_destroy(context);
  model_unload(weights);
  return 0;
}
