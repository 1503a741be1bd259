// What the contexts of a model share: its table, its devices, its loaded kernels and its weights.
#pragma once
#include <array>
#include <fstream>

#include "cpu.h"
#include "cuda.h"
#include "pytorch.h"

namespace fw {

// The CRC-32 of zip files, eight bytes at a time.
inline uint32_t crc32(const string& data) {
  static const auto tables = [] {
    std::array<std::array<uint32_t, 256>, 8> tables;
    for (uint32_t byte = 0; byte < 256; byte++) {
      uint32_t crc = byte;
      for (auto& table : tables) {
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1) * 0xEDB88320;
        table[byte] = crc;
      }
    }
    return tables;
  }();
  uint32_t crc = ~0u;
  size_t at = 0;
  for (uint64_t word; at + 8 <= data.size(); at += 8) {
    memcpy(&word, &data[at], 8);
    word ^= crc;
    crc = 0;
#pragma GCC unroll 8
    for (int byte = 0; byte < 8; byte++) crc ^= tables[7 - byte][word >> 8 * byte & 255];
  }
  for (; at < data.size(); at++) crc = crc >> 8 ^ tables[0][(crc ^ data[at]) & 255];
  return ~crc;
}

struct Weights {
  Table table;
  const Shim* shims;
  vector<std::unique_ptr<Device>> devices;
  Device* gpu = nullptr;
  vector<void*> functions;
  vector<std::shared_ptr<void>> ops;  // for each call that has no shim
  vector<Pointer> state;

  Weights(const i64* words, const Shim* shims, const char* path, int gpu_index) : shims(shims) {
    Reader{words}(table);
    for (const DeviceEntry& entry : table.devices) {
      if (entry.kind == DeviceEntry::cpu) devices.push_back(std::make_unique<Cpu>(entry, table));
      if (entry.kind == DeviceEntry::cuda) gpu = devices.emplace_back(std::make_unique<Cuda>(entry, gpu_index)).get();
      if (entry.kind == DeviceEntry::other) devices.push_back(std::make_unique<Foreign>(entry));
    }
    for (const Call& call : table.calls) ops.push_back(call.shim == ABSENT ? find_op(call) : nullptr);
    const auto entered = enter();
    for (const Binary& binary : table.binaries) functions.push_back(devices[binary.device]->load(binary));
    for (const vector<Variant>& variants : table.kernels)
      for (const Variant& variant : variants)
        for (const Launch& launch : variant.launches) prepare(launch);
    state.resize(table.state.size());
    if (path) read(path);
  }

  std::shared_ptr<void> enter() const { return gpu ? gpu->enter() : nullptr; }

 private:
  void prepare(const Launch& launch) {
    const Operation& shared = table.sizes[launch.grid.shared_bytes];
    const i64 fixed_shared_bytes = shared.kind == Operation::constant ? shared.a : 0;
    devices[table.binaries[launch.binary].device]->prepare(launch, functions[launch.binary], fixed_shared_bytes);
  }

  void read(const char* path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) fail(path, " could not be opened: ", strerror(errno));
    string data;
    for (size_t at = 0; at < state.size(); at++) {
      const State& entry = table.state[at];
      data.resize(entry.bytes);
      const char* fault = !file.seekg(entry.position).read(data.data(), entry.bytes) ? " is truncated"
                          : crc32(data) != entry.crc                                 ? " has been altered"
                                                                                     : nullptr;
      if (fault) fail(path, fault, ", or was not exported with this library: it lacks ", entry.names[0], ".");
      Device& device = *devices[entry.shape.device];
      state[at] = device.allocate(entry.bytes);
      device.upload(state[at].get(), data.data(), entry.bytes, nullptr);
    }
    for (const auto& device : devices) device->wait();
  }
};

}  // namespace fw
