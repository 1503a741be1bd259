// Runs a grid on one CPU thread: a cluster at a time, its blocks in turns, and their threads as fibres.
//
// The order is shuffled, and as unfair as the barriers allow: a thread runs until it has to wait, and the threads
// that were released last run first. So one warp or block gets far ahead, and a missing barrier shows.
#include "machine.h"

#include <sys/mman.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "fibre.h"

namespace emulation {

Position position;

namespace {

constexpr size_t STACK_BYTES = 256 * 1024;

struct Block;

struct Copy { void* target; unsigned char data[16]; unsigned group; };

struct Deferred { void (*run)(const void*); alignas(8) unsigned char state[MAX_DEFERRED_BYTES]; unsigned group; };
struct Queue { std::vector<Deferred> work; unsigned groups = 0; };

struct Thread {
  Fibre fibre;
  Block* block;
  unsigned index;
  char* stack = nullptr;
  const char* waits_at = nullptr;
  bool ended = false;
  unsigned arrivals = 0, waits = 0;  // at the cluster's barrier
  unsigned groups = 0;
  std::vector<Copy> copies;
  Queue deferred;
};

// As on the card, a barrier does not wait for threads that have returned.
struct Barrier {
  unsigned members = 0, arrived = 0, phase = 0;
  std::vector<Thread*> waiting;
};

struct Warp {
  Barrier barrier;
  unsigned offered = 0;   // a bit for each lane
  Offer offers[2][WARP];  // by phase: a lane may make its next offer before the others have read this one
};

struct Block {
  unsigned index, rank;
  Barrier barrier;
  std::vector<Warp> warps;
  std::vector<Thread> threads;
  std::vector<Thread*> ready;
  std::vector<unsigned char> statics;  // its `__shared__` variables, while another block runs
  std::vector<unsigned char> dynamic;
};

const Kernel* kernel;
const void* argument;
std::vector<Block> blocks;  // of the running cluster
Barrier cluster_barrier;
Thread* running;
std::vector<Thread*> sleepers;
Fibre scheduler;
std::vector<char*> stacks, free_stacks;
unsigned long long random_state;
bool waited_for_previous_kernel;
char error[512];

unsigned random_below(unsigned bound) {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return (random_state >> 32) * bound >> 32;
}

template <class T> void shuffle(std::vector<T>& items) {
  for (unsigned i = items.size(); i > 1; --i) std::swap(items[i - 1], items[random_below(i)]);
}

// Not memcpy, because AddressSanitizer would object to the red zones between the variables.
void copy_statics(volatile unsigned char* to, const unsigned char* from) {
  for (long i = 0; i < kernel->shared_end - kernel->shared_begin; ++i) to[i] = from[i];
}

bool release_if_complete(Barrier& barrier) {
  if (barrier.arrived == 0 || barrier.arrived < barrier.members) return false;
  shuffle(barrier.waiting);
  for (Thread* thread : barrier.waiting) thread->block->ready.push_back(thread);
  barrier.waiting.clear();
  barrier.arrived = 0;
  ++barrier.phase;
  return true;
}

void release_if_complete(Warp& warp) {
  Offer* offers = warp.offers[warp.barrier.phase % 2];
  if (!release_if_complete(warp.barrier)) return;
  for (int lane = 0; lane < WARP; ++lane) {
    if (!(warp.offered >> lane & 1)) memset(&offers[lane], POISON, sizeof(Offer));
  }
  warp.offered = 0;
}

void suspend(const char* reason) {
  running->waits_at = reason;
  running->fibre.switch_to(scheduler);
}

void thread_main() {
  kernel->run(argument);
  Warp& warp = running->block->warps[running->index / WARP];
  running->ended = true;
  cluster_barrier.arrived -= running->arrivals > cluster_barrier.phase;
  for (Barrier* barrier : {&cluster_barrier, &running->block->barrier, &warp.barrier}) --barrier->members;
  release_if_complete(cluster_barrier);
  release_if_complete(running->block->barrier);
  release_if_complete(warp);
  free_stacks.push_back(running->stack);
  suspend(nullptr);
}

char* take_stack() {
  if (free_stacks.empty()) {
    void* stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED) return nullptr;
    stacks.push_back(static_cast<char*>(stack));
    return stacks.back();
  }
  char* stack = free_stacks.back();
  free_stacks.pop_back();
  return stack;
}

void run_until_all_wait(Block& block) {
  position.block.x = block.index;
  position.rank = block.rank;
  copy_statics(kernel->shared_begin, block.statics.data());
  while (!block.ready.empty() && !*error) {
    running = block.ready.back();
    block.ready.pop_back();
    if (!running->stack) {
      if (!(running->stack = take_stack())) return void(strcpy(error, "no memory for a thread's stack"));
      // The tops of the stacks would otherwise all fall into one set of the cache.
      running->fibre.prepare(running->stack, STACK_BYTES - running->index % 64 * 192, thread_main);
    }
    position.thread.x = running->index;
    scheduler.switch_to(running->fibre);
  }
  if (block.barrier.members) copy_statics(block.statics.data(), kernel->shared_begin);
}

void reset(Block& block, unsigned index, unsigned threads, unsigned shared) {
  block.index = index;
  block.rank = index % blocks.size();
  block.barrier = {threads};
  block.warps.assign((threads + WARP - 1) / WARP, {});
  block.threads.assign(threads, {});
  block.statics.assign(kernel->shared_end - kernel->shared_begin, POISON);
  block.dynamic.assign(shared, POISON);
  for (unsigned i = 0; i < threads; ++i) {
    block.threads[i].block = &block;
    block.threads[i].index = i;
    ++block.warps[i / WARP].barrier.members;
    block.ready.push_back(&block.threads[i]);
  }
  shuffle(block.ready);
}

void run_cluster() {
  while (!*error) {
    std::vector<Block*> able;
    for (Block& block : blocks) {
      if (!block.ready.empty()) able.push_back(&block);
    }
    if (able.empty()) break;
    run_until_all_wait(*able[random_below(able.size())]);
  }
  for (Block& block : blocks) {
    for (Thread& thread : block.threads) {
      if (thread.ended || *error) continue;
      snprintf(error, sizeof error, "deadlock: thread %u of block %u waits at %s for threads that wait elsewhere",
               thread.index, block.index, thread.waits_at);
    }
  }
}

bool within(const void* address, unsigned bytes, const unsigned char* begin, size_t size) {
  return address >= begin && static_cast<const unsigned char*>(address) + bytes <= begin + size;
}

}  // namespace

void fail(const char* format, ...) {
  const int used = snprintf(error, sizeof error, "thread %u of block %u: ", position.thread.x, position.block.x);
  va_list values;
  va_start(values, format);
  vsnprintf(error + used, sizeof error - used, format, values);
  va_end(values);
  suspend(nullptr);
  abort();
}

void sync_block() {
  Barrier& barrier = running->block->barrier;
  ++barrier.arrived;
  barrier.waiting.push_back(running);
  release_if_complete(barrier);
  suspend("__syncthreads");
}

const Offer* exchange(const void* offer, unsigned bytes) {
  Warp& warp = running->block->warps[running->index / WARP];
  Offer* offers = warp.offers[warp.barrier.phase % 2];
  memcpy(&offers[running->index % WARP], offer, bytes);
  warp.offered |= 1u << running->index % WARP;
  ++warp.barrier.arrived;
  warp.barrier.waiting.push_back(running);
  release_if_complete(warp);
  suspend("a warp-wide operation");
  return offers;
}

void cluster_arrive() {
  if (running->arrivals++ != running->waits) fail("arrived twice at the cluster's barrier without a wait");
  ++cluster_barrier.arrived;
  release_if_complete(cluster_barrier);
}

void cluster_wait() {
  if (running->arrivals != running->waits + 1) fail("waited at the cluster's barrier without an arrival");
  if (cluster_barrier.phase < running->arrivals) {
    cluster_barrier.waiting.push_back(running);
    suspend("the cluster's barrier");
  }
  ++running->waits;
}

void wait_for_previous_kernel() { waited_for_previous_kernel = true; }

void* dynamic_shared() {
  if (running->block->dynamic.empty()) {
    static unsigned char none;
    return &none;
  }
  return running->block->dynamic.data();
}

void require_shared(const void* address, unsigned bytes) {
  const Block& own = *running->block;
  if (!within(address, bytes, kernel->shared_begin, own.statics.size()) &&
      !within(address, bytes, own.dynamic.data(), own.dynamic.size())) {
    fail("%p is not in shared memory", address);
  }
}

void* in_block(const void* shared, unsigned bytes, int rank) {
  require_shared(shared, bytes);
  if (unsigned(rank) >= blocks.size()) fail("a cluster of %zu blocks has no rank %d", blocks.size(), rank);
  Block &own = *running->block, &other = blocks[rank];
  if (&other == &own) return const_cast<void*>(shared);
  if (running->waits == 0) fail("touched the shared memory of rank %d, which may not have started", rank);
  if (other.barrier.members == 0) fail("touched the shared memory of rank %d, which has ended", rank);
  const auto* address = static_cast<const unsigned char*>(shared);
  return within(shared, bytes, own.dynamic.data(), own.dynamic.size()) ? &other.dynamic[address - own.dynamic.data()]
                                                                       : &other.statics[address - kernel->shared_begin];
}

// The card may write at any time up to the wait, so until then the target holds neither the old data nor the new.
void copy_later(void* shared, const void* sixteen_bytes) {
  Copy copy{shared, {}, running->groups};
  memcpy(copy.data, sixteen_bytes, sizeof copy.data);
  memset(shared, POISON, sizeof copy.data);
  running->copies.push_back(copy);
}

void commit_copies() { ++running->groups; }

void finish_copies(unsigned pending_groups) {
  auto copy = running->copies.begin();
  for (; copy != running->copies.end() && copy->group + pending_groups < running->groups; ++copy) {
    memcpy(copy->target, copy->data, sizeof copy->data);
  }
  running->copies.erase(running->copies.begin(), copy);
}

void sleep(const char* reason) {
  sleepers.push_back(running);
  suspend(reason);
}

void wake_sleepers() {
  shuffle(sleepers);
  for (Thread* thread : sleepers) thread->block->ready.push_back(thread);
  sleepers.clear();
}

void defer(void (*run)(const void*), const void* state, unsigned bytes) {
  Queue& own = running->deferred;
  own.work.push_back({run, {}, own.groups});
  memcpy(own.work.back().state, state, bytes);
}

void commit_deferred() { ++running->deferred.groups; }

void finish_deferred(unsigned pending_groups) {
  Queue& own = running->deferred;
  auto item = own.work.begin();
  for (; item != own.work.end() && item->group + pending_groups < own.groups; ++item) item->run(item->state);
  own.work.erase(own.work.begin(), item);
}

// Returns what went wrong, or an empty string. One launch runs at a time.
extern "C" const char* launch(const Kernel* launched, const void* launched_argument, unsigned grid, unsigned threads,
                              unsigned cluster, unsigned shared, bool must_wait, unsigned long long seed) {
  kernel = launched;
  argument = launched_argument;
  random_state = seed;
  waited_for_previous_kernel = false;
  *error = 0;
  free_stacks = stacks;
  sleepers.clear();
  position = {{}, {}, {threads, 1, 1}, {grid, 1, 1}, 0};
  blocks.clear();
  blocks.resize(cluster);

  std::vector<unsigned> starts;
  for (unsigned start = 0; start < grid; start += cluster) starts.push_back(start);
  shuffle(starts);
  for (unsigned start : starts) {
    cluster_barrier = {cluster * threads};
    for (unsigned rank = 0; rank < cluster; ++rank) reset(blocks[rank], start + rank, threads, shared);
    run_cluster();
    if (*error) return error;
  }
  return must_wait && !waited_for_previous_kernel ? "no thread called wait_for_previous_kernel" : "";
}

}  // namespace emulation
