// The functions that the library exports. They carry the model's name, so that a program can link to several models.
#include "entry.h"
#include "shims.inc"

asm(".pushsection .rodata\n.balign 8\nfw_table: .incbin \"table.bin\"\n.popsection");
extern "C" __attribute__((visibility("hidden"))) const fw::i64 fw_table[];

#pragma GCC visibility push(default)
extern "C" {

int model_load(const char* path, int gpu, void** weights) { return fw::load(fw_table, fw_shims, path, gpu, weights); }
void model_unload(void* weights) { fw::unload(weights); }
int model_create(void* weights, void** context) { return fw::create(weights, context); }
void model_destroy(void* context) { fw::destroy(context); }
int model_bind(void* context, const char* name, const DLTensor* tensor) { return fw::bind(context, name, tensor); }
int model_run(void* context, const DLTensor* inputs, size_t count, const DLTensor** outputs, size_t* made, void* on) {
  return fw::run(context, inputs, count, outputs, made, on);
}
int model_read(void* context, const DLTensor* output, void* to, void* on) { return fw::read(context, output, to, on); }
const char* model_error() { return fw::error(); }
}
#pragma GCC visibility pop
