// The CPU. Kernels go through the file's own runner, as they do from devices/cpu/launcher.py.
#pragma once
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>

#include "device.h"

extern "C" {
void GOMP_parallel(void (*)(void*), void*, unsigned, unsigned);
int omp_get_thread_num(), omp_get_num_threads(), omp_get_max_threads();
}

namespace fw {

class Cpu : public Device {
 public:
  Cpu(const DeviceEntry& entry, const Table& table) : work_for_a_thread(entry.work_for_a_thread) {
    index = ABSENT;
    std::ifstream processor("/proc/cpuinfo");
    string line, missing;
    while (getline(processor, line) && line.rfind("flags", 0) && line.rfind("Features", 0)) {
    }
    for (const string& feature : entry.features)
      if ((line + " ").find(" " + feature + " ") == string::npos) missing += " " + feature;
    if (!missing.empty()) fail("The model uses CPU instruction sets that this processor lacks:", missing, ".");
    dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL);  // kernels call it without naming it
    if (entry.runner != ABSENT) runner = (decltype(runner))load(table.binaries[entry.runner]);
  }

  Pointer allocate(i64 bytes) override {
    constexpr i64 HUGE_PAGE = 2 << 20, CACHE_LINE = 64;
    void* address;
    if (posix_memalign(&address, bytes >= 2 * HUGE_PAGE ? HUGE_PAGE : CACHE_LINE, std::max<i64>(bytes, 1)))
      fail("Allocating ", bytes, " bytes failed.");
    if (bytes >= 2 * HUGE_PAGE) madvise(address, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    return Pointer((char*)address, free);
  }

  void copy(char* target, const char* source, i64 bytes, void*) override { memcpy(target, source, bytes); }

  // The loader knows a library by its path, and descriptors are reused, so the hash is spelled into the path.
  void* load(const Binary& binary) override {
    string path = "/proc/self/fd/";
    for (unsigned char byte : binary.digest)
      for (int bit = 0; bit < 8; bit++) path += byte >> bit & 1 ? "./" : ".//";
    const int file = memfd_create(binary.function.c_str(), MFD_CLOEXEC);
    const bool written = file >= 0 && write(file, binary.code.data(), binary.code.size()) == i64(binary.code.size());
    void* library = written ? dlopen((path + text(file)).c_str(), RTLD_NOW) : nullptr;
    void* function = library ? dlsym(library, binary.function.c_str()) : nullptr;
    const string cause = function ? "" : written ? dlerror() : strerror(errno);
    close(file);
    if (!function) fail("The kernel ", binary.function, " could not be loaded: ", cause);
    return function;
  }

  bool launch(const BoundLaunch& launch, void*) override {
    const Tasks& record = launch.record.tasks;
    const Values& sizes = launch.sizes;
    const i64 tasks = sizes[record.tasks], work = sizes[record.work], workspace = sizes[record.workspace_bytes];
    if (tasks <= 0) return false;
    const Sizes& values = launch.record.values;
    Integers words{i64(GOMP_parallel), i64(omp_get_thread_num), i64(omp_get_num_threads), 1, i64(launch.function)};
    const i64 threads = std::max<i64>(std::min(tasks, work / work_for_a_thread), 1);
    words.insert(words.end(), {i64(launch.pointers.size()), i64(values.size()), tasks, threads, workspace});
    for (i64 pointer : launch.pointers) words.insert(words.end(), {0, pointer});
    for (Size value : values) words.push_back(sizes[value]);
    const i64 call[] = {omp_get_max_threads(), 0};
    if (const i64* failure = runner(words.data(), call)) {
      if (failure[0] <= 2) fail("Index ", failure[1], " is out of bounds for a dimension with size ", failure[2], ".");
      fail(failure[0] == 3 ? "An integer was divided by zero." : "A CPU kernel could not allocate its workspace.");
    }
    return true;
  }

 private:
  const i64* (*runner)(const i64* table, const i64* call) = nullptr;
  i64 work_for_a_thread;
};

}  // namespace fw
