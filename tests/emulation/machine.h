// What an emulated kernel asks of the machine that runs it.
#pragma once

#pragma GCC visibility push(default)
namespace emulation {

struct Index { unsigned x, y, z; };
struct Position { Index thread, block, block_size, grid_size; int rank; };
extern Position position;  // of the running thread

constexpr int WARP = 32;
constexpr unsigned char POISON = 0xff;  // NaN in every float type, and -1 in the integers
struct alignas(8) Offer { unsigned char bytes[24]; };

// Ends the launch, which then raises in Python.
[[noreturn]] void fail(const char* format, ...);

void sync_block();
// Waits for the warp, and gives each lane's offer. That of a lane that has returned is poison.
const Offer* exchange(const void* offer, unsigned bytes);
void cluster_arrive();
void cluster_wait();
void wait_for_previous_kernel();

void* dynamic_shared();
void require_shared(const void* address, unsigned bytes);
// Where the block of this rank keeps what the running block has at `shared`, until the next barrier.
void* in_block(const void* shared, unsigned bytes, int rank);

void copy_later(void* shared, const void* sixteen_bytes);
void commit_copies();
void finish_copies(unsigned pending_groups);

// Stops the thread until some thread wakes all that sleep.
void sleep(const char* reason);
void wake_sleepers();

// Asynchronous work of the running thread. It is done when its group is waited for.
constexpr unsigned MAX_DEFERRED_BYTES = 48;
void defer(void (*run)(const void* state), const void* state, unsigned bytes);
void commit_deferred();
void finish_deferred(unsigned pending_groups);

struct Kernel {
  void (*run)(const void* argument);
  unsigned long argument_bytes;
  // A kernel's only zero-initialised statics are its `__shared__` variables, so they are the whole of its .bss.
  unsigned char *shared_begin, *shared_end;
};

}  // namespace emulation
#pragma GCC visibility pop
