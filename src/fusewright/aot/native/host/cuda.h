// An NVIDIA GPU, through the driver alone, which is opened at run time so that building needs no toolkit.
// Kernels are launched as they are from devices/cuda/driver/launcher.py.
#pragma once
#include <dlfcn.h>

#include "device.h"

namespace fw {

class Cuda : public Device {
 public:
  Cuda(const DeviceEntry& entry, int gpu) {
    index = gpu;
    init(0u);
    get_device(&device, gpu);
    get_attribute(&major, COMPUTE_CAPABILITY_MAJOR, device);
    int minor;
    get_attribute(&minor, COMPUTE_CAPABILITY_MINOR, device);
    get_attribute(&shared_memory, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device);
    get_attribute(&has_clusters, CLUSTER_LAUNCH, device);
    const string offered = "sm_" + text(major) + text(minor);
    if (!entry.architecture.empty() && entry.architecture != offered)
      fail("The model was compiled for the architecture ", entry.architecture, ", and GPU ", gpu, " has ", offered,
           ".");
    retain(&context, device);
  }

  ~Cuda() override {
    push.unchecked(context);
    synchronize.unchecked();
    for (void* module : modules) unload_module.unchecked(module);
    leave();
    release.unchecked(device);
  }

  std::shared_ptr<void> enter() override {
    push(context);
    return std::shared_ptr<void>(this, [this](void*) { leave(); });
  }

  Pointer allocate(i64 bytes) override {
    char* address;
    allocate_memory(&address, size_t(std::max<i64>(bytes, 1)));
    return Pointer(address, [this](char* address) {
      push.unchecked(context);
      synchronize.unchecked();
      free_memory.unchecked(address);
      leave();
    });
  }

  void copy(char* target, const char* source, i64 bytes, void* stream) override {
    if (bytes) copy_on_device(target, source, size_t(bytes), stream);
  }
  void upload(char* target, const char* source, i64 bytes, void* stream) override {
    // The driver has read pageable memory by the time that it returns, but not pinned memory.
    const string pageable(source, bytes);
    if (bytes) copy_to_device(target, pageable.data(), size_t(bytes), stream);
  }
  void download(char* target, const char* source, i64 bytes, void* stream) override {
    if (bytes) copy_to_host(target, source, size_t(bytes), stream);
    synchronize_stream(stream);
  }
  void wait() override { synchronize(); }

  void* load(const Binary& binary) override {
    void *module, *function;
    load_module(&module, binary.code.data());
    modules.push_back(module);
    get_function(&function, module, binary.function.c_str());
    int fixed;
    get_function_attribute(&fixed, SHARED_SIZE_BYTES, function);
    set_function_attribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_memory - fixed);
    if (has_clusters) set_function_attribute(function, NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
    return function;
  }

  void prepare(const Launch& launch, void* function, i64 fixed_shared_bytes) override {
    const Grid& grid = launch.grid;
    if (grid.carve_out != ABSENT)
      set_function_attribute(function, PREFERRED_SHARED_MEMORY_CARVEOUT, int(grid.carve_out));
    if (grid.cluster > 1) {
      // Cards of one architecture differ in how large a cluster may be.
      const Config config{{1, 1, 1}, {unsigned(grid.threads), 1, 1}, unsigned(fixed_shared_bytes), nullptr, nullptr, 0};
      int allowed;
      largest_cluster(&allowed, function, &config);
      if (grid.cluster > allowed)
        fail("The model launches clusters of ", grid.cluster, " blocks, and GPU ", index, " allows only ", allowed,
             ". Export it again on a GPU or a MIG slice like this one.");
    }
    const size_t words = launch.pointers.size() + launch.values.size() + grid.starts_early;
    if (first_map_word(words) + grid.maps.size() * MAP_WORDS > MAX_ARGUMENT_WORDS)
      fail("A kernel has too many arguments.");
  }

  bool launch(const BoundLaunch& launch, void* stream) override {
    const Grid& grid = launch.record.grid;
    const Values& sizes = launch.sizes;
    if (sizes[grid.blocks] <= 0) return false;
    const bool dependent = major >= 9 && (launch.follows_ours || grid.starts_early);

    alignas(MAP_ALIGNMENT) i64 argument[MAX_ARGUMENT_WORDS];
    i64* next = std::copy(launch.pointers.begin(), launch.pointers.end(), argument);
    for (Size value : launch.record.values) *next++ = sizes[value];
    if (grid.starts_early) *next++ = launch.follows_ours || !dependent;
    next = argument + first_map_word(next - argument);
    for (const TensorMap& map : grid.maps) {
      encode(next, launch.pointers[map.pointer], map, sizes);
      next += MAP_WORDS;
    }

    Attribute attributes[2];
    Config config{{unsigned(sizes[grid.blocks]), 1, 1}, {unsigned(grid.threads), 1, 1},
                  unsigned(sizes[grid.shared_bytes]), stream, attributes, 0};
    if (grid.cluster > 1) attributes[config.count++] = {CLUSTER_DIMENSION, {unsigned(grid.cluster), 1, 1}};
    if (dependent) attributes[config.count++] = {PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    void* parameters[] = {argument};
    launch_kernel(&config, launch.function, parameters, nullptr);
    return true;
  }

 private:
  // From the driver's cuda.h.
  enum { COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97 };
  enum { CLUSTER_LAUNCH = 120 };
  enum { SHARED_SIZE_BYTES = 1, MAX_DYNAMIC_SHARED_SIZE_BYTES = 8, NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14 };
  enum { PREFERRED_SHARED_MEMORY_CARVEOUT = 9 };
  enum { CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6 };
  enum { NONE = 0, UINT16 = 1, SWIZZLE_128_BYTES = 3, PROMOTE_256_BYTES = 3 };
  struct Attribute {
    int id;
    alignas(8) unsigned value[16];
  };
  struct Config {
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
    Attribute* attributes;
    unsigned count;
  };
  static constexpr size_t MAX_ARGUMENT_WORDS = 512, MAP_WORDS = 16, MAP_ALIGNMENT = 64;

  static size_t first_map_word(size_t words_before) { return (words_before + 7) / 8 * 8; }

  // A function of the driver, which is given arguments of exactly its parameters' types.
  struct Function {
    const char* name;
    void* address = find(name);

    static void* find(const char* name) {
      static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
      if (!driver) fail("The model needs an NVIDIA GPU, and the driver's libcuda.so.1 was not found.");
      if (void* found = dlsym(driver, name)) return found;
      fail("The NVIDIA driver is too old: it has no ", name, ".");
    }
    template <class... Args> int unchecked(Args... args) const { return ((int (*)(Args...))address)(args...); }
    template <class... Args> void operator()(Args... args) const {
      if (const int status = unchecked(args...)) {
        const char* description = nullptr;
        Function{"cuGetErrorString"}.unchecked(status, &description);
        fail(name, " failed with status ", status, ": ", description ? description : "no description");
      }
    }
  };

  void leave() {
    void* popped;
    pop.unchecked(&popped);
  }

  void encode(void* target, i64 address, const TensorMap& map, const Values& sizes) {
    const i64 extents[] = {sizes[map.width], sizes[map.height], sizes[map.batches]};
    const i64 strides[] = {2 * sizes[map.stride], 2 * sizes[map.batch_stride]};
    const unsigned box[] = {unsigned(sizes[map.box_width]), unsigned(sizes[map.box_height]), 1}, steps[] = {1, 1, 1};
    const int swizzle = sizes[map.swizzled] ? SWIZZLE_128_BYTES : NONE;
    encode_map(target, UINT16, 3u, address + 2 * sizes[map.offset], extents, strides, box, steps, NONE, swizzle,
               PROMOTE_256_BYTES, NONE);
  }

  const Function init{"cuInit"}, get_device{"cuDeviceGet"}, get_attribute{"cuDeviceGetAttribute"},
      retain{"cuDevicePrimaryCtxRetain"}, release{"cuDevicePrimaryCtxRelease_v2"}, push{"cuCtxPushCurrent_v2"},
      pop{"cuCtxPopCurrent_v2"}, synchronize{"cuCtxSynchronize"}, synchronize_stream{"cuStreamSynchronize"},
      allocate_memory{"cuMemAlloc_v2"}, free_memory{"cuMemFree_v2"}, copy_on_device{"cuMemcpyDtoDAsync_v2"},
      copy_to_device{"cuMemcpyHtoDAsync_v2"}, copy_to_host{"cuMemcpyDtoHAsync_v2"}, load_module{"cuModuleLoadData"},
      unload_module{"cuModuleUnload"}, get_function{"cuModuleGetFunction"},
      get_function_attribute{"cuFuncGetAttribute"}, set_function_attribute{"cuFuncSetAttribute"},
      launch_kernel{"cuLaunchKernelEx"}, encode_map{"cuTensorMapEncodeTiled"},
      largest_cluster{"cuOccupancyMaxPotentialClusterSize"};
  int device, major, shared_memory, has_clusters;
  void* context;
  vector<void*> modules;
};

}  // namespace fw
