// Runs a table of launches, on the threads of PyTorch's own OpenMP runtime.
#pragma once
#include "task.h"

namespace fw {

// The layouts below are packed by launcher.py.
struct Pointer { i64 argument, offset; };

struct Launch {
  int (*kernel)(Task&);
  i64 pointer_count, value_count, tasks, most_threads, workspace_bytes;

  const Pointer* pointers() const { return (const Pointer*)(this + 1); }
  const i64* values() const { return (const i64*)(pointers() + pointer_count); }
  const Launch* next() const { return (const Launch*)(values() + value_count); }
};

struct Table {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*team_size)();
  i64 launch_count;
};

struct Call {
  i64 threads;
  i64 addresses[];
};

struct Failure { i64 status, index, size; };

struct Job {
  const Table* table;
  const Launch* launch;
  char* const* pointers;
  Failure* failures;  // one for each thread
};

constexpr i64 CACHE_LINE = 64, STACK_WORKSPACE_BYTES = 32 * 1024;

static void run_share(const Job& job, i64 thread, i64 threads) {
  const Launch& launch = *job.launch;
  if (threads > launch.most_threads) threads = launch.most_threads;
  if (thread >= threads) return;
  alignas(CACHE_LINE) char stack[STACK_WORKSPACE_BYTES];
  const i64 begin = launch.tasks * thread / threads, end = launch.tasks * (thread + 1) / threads;
  Task task{job.pointers, launch.values(), begin, end, stack};
  void* heap = nullptr;
  if (launch.workspace_bytes > STACK_WORKSPACE_BYTES) {
    heap = __builtin_malloc(launch.workspace_bytes + CACHE_LINE);
    task.workspace = (char*)(((i64)heap + CACHE_LINE - 1) & -CACHE_LINE);
  }
  if (int status = task.workspace ? launch.kernel(task) : out_of_memory)
    job.failures[thread] = {status, task.bad_index, task.bad_size};
  if (heap) __builtin_free(heap);
}

static void run_in_team(void* shared) {
  const Job& job = *(const Job*)shared;
  run_share(job, job.table->thread_number(), job.table->team_size());
}

}  // namespace fw

// Gives null, or the first failure, which stays readable until this thread's next call.
extern "C" const fw::Failure* fw_run(const fw::Table* table, const fw::Call* call) {
  using namespace fw;
  Failure failures[call->threads];
  for (Failure& failure : failures) failure.status = ok;
  const Launch* launch = (const Launch*)(table + 1);
  for (i64 done = 0; done < table->launch_count; done++, launch = launch->next()) {
    char* pointers[launch->pointer_count + 1];
    for (i64 i = 0; i < launch->pointer_count; i++)
      pointers[i] = (char*)(call->addresses[launch->pointers()[i].argument] + launch->pointers()[i].offset);
    Job job{table, launch, pointers, failures};
    // The team is always whole, even if some of it idles: OpenMP ends the threads that a smaller team leaves out.
    if (call->threads > 1 && launch->most_threads > 1) table->parallel(run_in_team, &job, call->threads, 0);
    else run_share(job, 0, 1);
    for (const Failure& failure : failures) {
      static thread_local Failure reported;
      if (failure.status != ok) return &(reported = failure);
    }
  }
  return nullptr;
}
