// Runs a launch on the CPU: a block at a time, each thread a fibre that runs until it must wait.
//
// A warp goes as far ahead of the others as the barriers let it, so a missing barrier gives a wrong result
// when warps take their turns in one order or in the other. CFE_WARP_ORDER=descending reverses blocks, warps
// and lanes. This file is built without sanitizers, which do not follow a change of stack.
#include <ucontext.h>

#include <cstdlib>
#include <cstring>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kStackBytes = (1 << 16) + 320;  // staggered in the cache

enum class State { runnable, at_shuffle, at_warp_barrier, at_block_barrier, finished };

// swapcontext makes a system call, so it only starts a fibre. After that, these are all that is saved.
using Registers = void* [5];

struct Fibre {
  Registers registers;
  bool started;
  State state;
  dim3 index;
  int shuffles;
  float offered[2];  // in turns: a lane may be one shuffle ahead of the lane that reads it
};

Fibre fibres[kMostThreads];
alignas(64) char stacks[kMostThreads][kStackBytes];
Registers scheduler;
unsigned current;
const std::function<void()>* body;
cudaStream_t last_stream;

[[gnu::noipa]] void jump(Registers to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void wait(State state) {
  fibres[current].state = state;
  if (!__builtin_setjmp(fibres[current].registers)) jump(scheduler);
}

void serve() {
  for (;;) {
    (*body)();
    wait(State::finished);
  }
}

[[gnu::noipa]] void start(unsigned thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread];
  context.uc_stack.ss_size = kStackBytes;
  context.uc_link = nullptr;
  makecontext(&context, serve, 0);
  fibres[thread].started = true;
  setcontext(&context);
}

[[gnu::noipa]] void resume(unsigned thread) {
  current = thread;
  threadIdx = fibres[thread].index;
  if (__builtin_setjmp(scheduler)) return;
  fibres[current].started ? jump(fibres[current].registers) : start(current);
}

// If these threads all wait in this state, they go on.
bool release(unsigned first, unsigned count, State state) {
  for (unsigned i = first; i < first + count; ++i) {
    if (fibres[i].state != state) return false;
  }
  for (unsigned i = first; i < first + count; ++i) fibres[i].state = State::runnable;
  return true;
}

bool run_block(unsigned threads, bool descending) {
  do {
    for (unsigned turn = 0; turn < threads; turn += kWarp) {
      const unsigned first = descending ? threads - kWarp - turn : turn;
      do {
        for (unsigned lane = 0; lane < kWarp; ++lane) resume(first + (descending ? kWarp - 1 - lane : lane));
      } while (release(first, kWarp, State::at_shuffle) || release(first, kWarp, State::at_warp_barrier));
    }
  } while (release(0, threads, State::at_block_barrier));
  return release(0, threads, State::finished);
}

}  // namespace

void __syncthreads() { wait(State::at_block_barrier); }

void __syncwarp() { wait(State::at_warp_barrier); }

float __shfl_xor_sync(unsigned lanes, float value, int flipped) {
  if (lanes != ~0u) std::abort();  // only whole warps are emulated
  const int turn = fibres[current].shuffles++ % 2;
  fibres[current].offered[turn] = value;
  wait(State::at_shuffle);
  return fibres[current ^ flipped].offered[turn];
}

cudaError_t emulate(dim3 grid, dim3 block, cudaStream_t stream, const std::function<void()>& thread) {
  const unsigned threads = block.x * block.y;
  if (threads == 0 || threads > kMostThreads || threads % kWarp || block.z != 1 || grid.y > 65535 ||
      grid.z != 1) {
    return "invalid configuration argument";
  }
  const char* order = std::getenv("CFE_WARP_ORDER");
  const bool descending = order && std::strcmp(order, "descending") == 0;
  gridDim = grid, blockDim = block, body = &thread, last_stream = stream;
  for (unsigned i = 0; i < threads; ++i)
    fibres[i].index = dim3(i % block.x, i / block.x, 0), fibres[i].shuffles = 0;

  const uint64_t blocks = uint64_t{grid.x} * grid.y;
  for (uint64_t turn = 0; turn < blocks; ++turn) {
    const uint64_t index = descending ? blocks - 1 - turn : turn;
    blockIdx = dim3(index % grid.x, index / grid.x, 0);
    if (!run_block(threads, descending)) {
      for (Fibre& fibre : fibres) fibre.started = false;
      return "threads diverged at a barrier or a shuffle";
    }
  }
  return nullptr;
}

extern "C" [[gnu::visibility("default")]] cudaStream_t stream_of_last_launch() { return last_stream; }
