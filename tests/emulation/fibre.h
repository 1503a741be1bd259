// Stacks that take turns on one thread.
#pragma once

#include <cstddef>

#if defined(__x86_64__)

// swapcontext makes a system call at each switch, which would be most of a test's time.
extern "C" void switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

struct Fibre {
  void* top;

  // `entry` must not return. Under it lie the six saved registers, and above it the slot of a return address.
  void prepare(char* stack, size_t bytes, void (*entry)()) {
    void** end = reinterpret_cast<void**>(stack + bytes);
    end[-1] = nullptr;
    end[-2] = reinterpret_cast<void*>(entry);
    top = end - 8;
  }

  void switch_to(Fibre& next) { switch_stack(&top, next.top); }
};

#else

#include <ucontext.h>

struct Fibre {
  ucontext_t context;

  void prepare(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = bytes;
    makecontext(&context, entry, 0);
  }

  void switch_to(Fibre& next) { swapcontext(&context, &next.context); }
};

#endif
