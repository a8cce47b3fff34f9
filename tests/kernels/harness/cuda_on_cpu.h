// Enough of CUDA to run our kernels on a CPU, in an order that makes their mistakes show.
//
// Blocks run one after another. Each thread is a fiber that runs until its next barrier or warp
// operation, and each warp runs ahead as far as the next barrier. The order of blocks, warps and
// lanes is the caller's choice. Threads never interleave between those points, so an update lost
// for want of an atomic is not modelled.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <utility>

#define __global__
#define __device__

static struct { unsigned x; } threadIdx, blockIdx;

namespace cpu {

constexpr int LANES = 32, MAX_THREADS = 1024, STACK_BYTES = 64 * 1024;
enum State { READY, AT_WARP_OP, AT_BARRIER, DONE };

// ---- Fibers ----

#ifdef __x86_64__
// swapcontext makes a system call on every switch, and this does not.
using Context = void*;
extern "C" void switch_stack(Context* from, Context* to);
asm(".text\nswitch_stack:\n"
    "push %rbx\n push %rbp\n push %r12\n push %r13\n push %r14\n push %r15\n"
    "mov %rsp, (%rdi)\n mov (%rsi), %rsp\n"
    "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbp\n pop %rbx\n ret\n");

static void start(Context* context, char* stack, void (*entry)()) {
  void** top = reinterpret_cast<void**>(stack + STACK_BYTES);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(entry);
  *context = top - 8;  // below it, the six saved registers
}

// Kernels run with denormals flushed, as CuPy's -ftz=true has them.
static void flush_denormals(bool on) { __builtin_ia32_ldmxcsr(on ? 0x9fc0 : 0x1f80); }
#else
}  // namespace cpu
#include <ucontext.h>
namespace cpu {
using Context = ucontext_t;
static void switch_stack(Context* from, Context* to) { swapcontext(from, to); }

static void start(Context* context, char* stack, void (*entry)()) {
  getcontext(context);
  context->uc_stack = {stack, 0, STACK_BYTES};
  makecontext(context, entry, 0);
}

static void flush_denormals(bool) {}
#endif

static struct Fiber {
  Context context;
  State state;
  int line;        // of the call it waits at
  uint64_t value;  // that it brings to a warp operation
} fibers[MAX_THREADS];

alignas(16) static char stacks[MAX_THREADS][STACK_BYTES];
static Context scheduler;
static uint64_t exchanged[LANES];
static void (*kernel)(const uint64_t*);
static const uint64_t* arguments;
static char error[200];

static void wait(State state, int line) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  fiber.line = line;
  switch_stack(&fiber.context, &scheduler);
}

static void run_thread() {
  kernel(arguments);
  wait(DONE, 0);
}

// Waits for the whole warp, and leaves each lane's value in `exchanged`.
template <class T>
static void exchange(unsigned mask, T value, int line) {
  if (mask != ~0u) snprintf(error, sizeof error, "line %d: only the full warp mask works", line);
  fibers[threadIdx.x].value = 0;
  memcpy(&fibers[threadIdx.x].value, &value, sizeof value);
  wait(AT_WARP_OP, line);
}

template <class To, class From>
static To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// ---- Scheduling ----

enum Order : uint64_t { FORWARD, REVERSE };  // any other value seeds a shuffle
static uint64_t order, random_state;

static void arrange(unsigned* items, unsigned n) {
  for (unsigned i = 0; i < n; i++) items[i] = order == REVERSE ? n - 1 - i : i;
  for (unsigned i = n; order > REVERSE && i > 1; i--) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    std::swap(items[i - 1], items[(random_state >> 32) * i >> 32]);
  }
}

// Threads that have to meet must all be waiting at the same call.
static bool together(const Fiber* group, unsigned n) {
  static const char* states[] = {"is running", "is at a warp op", "is at a barrier", "has exited"};
  for (const Fiber* other = group; other < group + n && !*error; other++) {
    if (other->state == group->state && other->line == group->line) continue;
    snprintf(error, sizeof error, "threads diverge: %td %s (line %d) but %td %s (line %d)",
             group - fibers, states[group->state], group->line, other - fibers,
             states[other->state], other->line);
  }
  return !*error;
}

static void run_warp(unsigned warp) {
  Fiber* lanes = fibers + warp * LANES;
  unsigned turn[LANES];
  do {
    for (int lane = 0; lane < LANES; lane++) exchanged[lane] = lanes[lane].value;
    arrange(turn, LANES);
    for (unsigned lane : turn) {
      threadIdx.x = warp * LANES + lane;
      switch_stack(&scheduler, &lanes[lane].context);
    }
  } while (together(lanes, LANES) && lanes->state == AT_WARP_OP);
}

static void* poisoned[64];  // the shared arrays that this block has met
static unsigned n_poisoned;

// The build puts a call to this after each __shared__ declaration.
static void poison_once(void* array, size_t size) {
  for (unsigned i = 0; i < n_poisoned; i++) {
    if (poisoned[i] == array) return;
  }
  poisoned[n_poisoned++] = memset(array, 0xa5, size);
}

static void run_block(unsigned n_thread) {
  unsigned turn[MAX_THREADS / LANES];
  n_poisoned = 0;
  for (unsigned i = 0; i < n_thread; i++) start(&fibers[i].context, stacks[i], run_thread);
  do {
    arrange(turn, n_thread / LANES);
    for (unsigned i = 0; i < n_thread / LANES && !*error; i++) run_warp(turn[i]);
  } while (together(fibers, n_thread) && fibers->state == AT_BARRIER);
}

// ---- Entry points ----

// A kernel, and its parameters as the compiler sees them.
struct Entry {
  void (*call)(const uint64_t*);
  const char* signature;
};

template <auto Kernel, class... Parameters, size_t... I>
static void unpack(const uint64_t* words, void (*)(Parameters...), std::index_sequence<I...>) {
  Kernel(bit_cast<Parameters>(words[I])...);
}

template <class T> static const char* describe() { return __PRETTY_FUNCTION__; }

template <auto Kernel, class... Parameters>
static Entry entry(void (*)(Parameters...)) {
  auto call = [](const uint64_t* words) {
    unpack<Kernel>(words, Kernel, std::index_sequence_for<Parameters...>{});
  };
  return {call, describe<void(Parameters...)>()};
}

// Returns what went wrong, or an empty string.
extern "C" const char* launch(void (*call)(const uint64_t*), unsigned n_block, unsigned n_thread,
                              const uint64_t* words, uint64_t chosen_order) {
  kernel = call, arguments = words, order = random_state = chosen_order, *error = 0;
  unsigned* turn = new unsigned[n_block];
  arrange(turn, n_block);
  flush_denormals(true);
  for (unsigned i = 0; i < n_block && !*error; i++) {
    blockIdx.x = turn[i];
    run_block(n_thread);
  }
  flush_denormals(false);
  delete[] turn;
  return error;
}

// One IEEE operation, denormals kept. The volatiles hold it between the two changes of mode.
template <class T, class Op>
static auto exactly(T a, T b, Op op) {
  volatile T x = a, y = b;
  flush_denormals(false);
  volatile auto result = op(x, y);
  flush_denormals(true);
  return result;
}

}  // namespace cpu

// ---- CUDA's built-ins ----

#define AT_LINE int line = __builtin_LINE()

static void __syncthreads(AT_LINE) { cpu::wait(cpu::AT_BARRIER, line); }
static void __syncwarp(unsigned mask = ~0u, AT_LINE) { cpu::exchange(mask, 0, line); }

template <class T>
static T __shfl_sync(unsigned mask, T value, int lane, AT_LINE) {
  cpu::exchange(mask, value, line);
  return cpu::bit_cast<T>(cpu::exchanged[lane % cpu::LANES]);
}
template <class T>
static T __shfl_up_sync(unsigned mask, T value, int step, AT_LINE) {
  int lane = threadIdx.x % cpu::LANES;
  return __shfl_sync(mask, value, lane >= step ? lane - step : lane, line);
}
template <class T>
static T __shfl_xor_sync(unsigned mask, T value, int bits, AT_LINE) {
  return __shfl_sync(mask, value, threadIdx.x % cpu::LANES ^ bits, line);
}
static unsigned __match_any_sync(unsigned mask, int value, AT_LINE) {
  cpu::exchange(mask, value, line);
  unsigned lanes = 0;
  for (int lane = 0; lane < cpu::LANES; lane++) {
    lanes |= unsigned(cpu::exchanged[lane] == unsigned(value)) << lane;
  }
  return lanes;
}
static unsigned __ballot_sync(unsigned mask, bool vote, AT_LINE) {
  unsigned agree = __match_any_sync(mask, vote, line);
  return vote ? agree : ~agree;
}

template <class T> static T atomicExch(T* at, T value) { return std::exchange(*at, value); }
template <class T> static T atomicAdd(T* at, T value) { return atomicExch<T>(at, *at + value); }
template <class T> static T min(T a, T b) { return a < b ? a : b; }
template <class T> static T max(T a, T b) { return a > b ? a : b; }
static int __popc(unsigned x) { return __builtin_popcount(x); }
static int __ffs(unsigned x) { return __builtin_ffs(x); }
static float __uint_as_float(unsigned x) { return cpu::bit_cast<float>(x); }
static unsigned __float_as_uint(float x) { return cpu::bit_cast<unsigned>(x); }
static int __float_as_int(float x) { return cpu::bit_cast<int>(x); }
static double __longlong_as_double(long long x) { return cpu::bit_cast<double>(x); }
static long long __double_as_longlong(double x) { return cpu::bit_cast<long long>(x); }

// ---- What common.cuh writes in PTX ----

template <class T>
static T add(T a, T b) { return cpu::exactly(a, b, [](T x, T y) { return x + y; }); }
template <class T>
static T mul(T a, T b) { return cpu::exactly(a, b, [](T x, T y) { return x * y; }); }
template <class T>
static T sub(T a, T b) { return cpu::exactly(a, b, [](T x, T y) { return x - y; }); }
template <class T>
static T divide(T a, T b) { return cpu::exactly(a, b, [](T x, T y) { return x / y; }); }
static double float_to_double(float a) {
  return cpu::exactly(a, a, [](float x, float) { return double(x); });
}
static float double_to_float(double a) {
  return cpu::exactly(a, a, [](double x, double) { return float(x); });
}
static float half_to_float(short bits) { return cpu::bit_cast<_Float16>(bits); }
static short float_to_half(float x) { return cpu::bit_cast<short>(_Float16(x)); }
