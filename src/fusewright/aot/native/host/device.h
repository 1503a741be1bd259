// What the host needs of a device, and the memory that a context keeps on one.
#pragma once
#include <map>
#include <memory>

#include "table.h"

namespace fw {

// An address that keeps its memory alive, if that is ours.
using Pointer = std::shared_ptr<char>;
inline Pointer borrowed(void* address) { return Pointer(Pointer(), (char*)address); }
inline Pointer moved(const Pointer& base, i64 bytes) { return Pointer(base, base.get() + bytes); }

struct Values;

struct BoundLaunch {
  const Launch& record;
  const Values& sizes;
  void* function;
  Integers pointers;
  bool follows_ours;  // the last thing that was queued is a kernel of this run
};

struct Device {
  i64 index = 0;

  virtual ~Device() = default;
  // The other methods are called while the result lives.
  virtual std::shared_ptr<void> enter() { return nullptr; }
  virtual Pointer allocate(i64 bytes) = 0;
  virtual void copy(char* target, const char* source, i64 bytes, void* stream) = 0;
  // The source may be freed once this returns.
  virtual void upload(char* target, const char* source, i64 bytes, void* stream) {
    copy(target, source, bytes, stream);
  }
  virtual void download(char* target, const char* source, i64 bytes, void* stream) {
    copy(target, source, bytes, stream);
  }
  virtual void wait() {}
  virtual void* load(const Binary& binary) { fail("The host cannot load ", binary.function, "."); }
  // Called once for each launch of the model, before any runs. Shared bytes that vary with sizes are given as 0.
  virtual void prepare(const Launch&, void* /*function*/, i64 /*fixed_shared_bytes*/) {}
  // Gives false if the launch had nothing to do, and was skipped.
  virtual bool launch(const BoundLaunch&, void* /*stream*/) { return false; }
};

// A block may be handed out again while the device still uses it, because a context's work is on one stream.
class Pool {
 public:
  explicit Pool(Device& device) : device(device) {}

  Pointer take(i64 bytes) {
    auto found = idle.lower_bound(bytes = std::max<i64>(bytes, 1));
    if (found == idle.end()) {
      if (!idle.empty()) idle.erase(std::prev(found));  // so that growing sizes leave no trail of blocks
      found = idle.emplace(bytes, device.allocate(bytes));
    }
    const auto block = *found;
    idle.erase(found);
    return Pointer(block.second.get(), [this, block](char*) { idle.insert(block); });
  }

 private:
  Device& device;
  std::multimap<i64, Pointer> idle;
};

// A shape at known sizes.
struct Extent {
  Integers sizes, strides;
  i64 width;

  i64 bytes() const {
    i64 last = 0;
    for (size_t dim = 0; dim < sizes.size(); dim++) {
      if (sizes[dim] <= 0) return 0;
      last += (sizes[dim] - 1) * strides[dim];
    }
    return (last + 1) * width;
  }

  // The stride of a dimension of size 1 means nothing.
  bool lies_like(const Integers& other) const {
    for (size_t dim = 0; dim < sizes.size(); dim++)
      if (sizes[dim] != 1 && strides[dim] != other[dim]) return !bytes();
    return true;
  }
};

struct Values {
  Integers values;

  explicit Values(const Table& table) : values(table.sizes.size()) { update(table); }
  void update(const Table& table) {
    for (size_t at = 0; at < values.size(); at++) values[at] = table.sizes[at].apply(values);
  }
  i64 operator[](Size size) const { return values[size]; }
  Integers operator[](Sizes sizes) const {
    for (i64& size : sizes) size = values[size];
    return sizes;
  }
  Extent operator[](const Shape& shape) const {
    return {(*this)[shape.sizes], (*this)[shape.strides], shape.dtype.bytes};
  }
  bool meet(const Sizes& conditions) const {
    return std::all_of(conditions.begin(), conditions.end(), [&](Size condition) { return values[condition] >= 0; });
  }
};

}  // namespace fw
