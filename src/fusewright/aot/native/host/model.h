/* Runs one exported model, with no Python. `fusewright inspect` on its .fw file lists its inputs and its buffers.
 *
 * A function that gives an int gives 0 on success. Otherwise model_error() says what went wrong.
 * A stream is a CUstream or a cudaStream_t of the GPU's primary context, or NULL. */
#ifndef model_H_
#define model_H_

#include "dlpack.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The kernels and the weights. Any number of threads and contexts may share them. */
typedef struct model_weights model_weights;
/* Working memory, results, and a copy of each buffer that the model writes. One thread uses it at a time. */
typedef struct model_context model_context;

/* Reads the weights from the .fw file that was exported with this library. With a NULL path, each context must bind
 * all of them. `gpu` is the index of the GPU, if the model uses one. */
int model_load(const char* path, int gpu, model_weights** weights);
/* The weights last until their contexts are destroyed too. */
void model_unload(model_weights* weights);

int model_create(model_weights* weights, model_context** context);
void model_destroy(model_context* context);

/* From now on this context uses your memory for a weight or a buffer, which must be aligned to 16 bytes.
 * NULL undoes that, and also gives a written buffer its exported value again. */
int model_bind(model_context* context, const char* name, const DLTensor* tensor);

/* The inputs are the flattened arguments that the export did not fix, and the outputs the tensors, ints and bools among
 * the flattened results. An int or a bool is a CPU tensor of one int64. An input on the CPU is copied if the model
 * wants it on another device.
 *
 * The outputs belong to the context. They may be inputs of its next run, and end when that run returns.
 * On a GPU the work is queued on `stream`. Let it finish before you give this context another stream. */
int model_run(model_context* context, const DLTensor* inputs, size_t input_count, const DLTensor** outputs,
              size_t* output_count, void* stream);

/* Waits for `stream`, and copies an output's elements to CPU memory, in row-major order. */
int model_read(model_context* context, const DLTensor* output, void* target, void* stream);

/* The last error on this thread. */
const char* model_error(void);

#ifdef __cplusplus
}
#endif
#endif
