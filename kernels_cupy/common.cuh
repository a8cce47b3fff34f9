// Shared by all kernels. It includes no header, since NVRTC has no standard library.

using i64 = long long;
using u64 = unsigned long long;

constexpr int WARP = 32;
constexpr int BLOCK = 256;  // threads in every block; launch.py has the same figure
constexpr int WARPS = BLOCK / WARP;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int DROPPED = -1;

__device__ inline i64 global_thread() { return i64(blockIdx.x) * BLOCK + threadIdx.x; }
__device__ inline i64 global_warp() { return global_thread() / WARP; }
__device__ inline int lane_id() { return threadIdx.x % WARP; }

// Read as unsigned, a negative index is huge, so one comparison guards both ends.
__device__ inline bool within(i64 index, i64 size) { return u64(index) < u64(size); }

// What a kernel tells the host. It lives in pinned host memory, so reading it takes no copy.
struct Status {
  i64 invalid;  // set on bad input; the host then finds the culprit and words the error
  i64 size;     // of an output that depends on the data
};

// The status is null when the validity check is off.
__device__ inline void complain(Status* status) {
  if (status) status->invalid = 1;
}

// ---- Floating point, to the same bits as NumPy ----

struct Half { short bits; };
struct BFloat16 { short bits; };

// CuPy compiles with -ftz=true, which flushes float32 denormals, and lets a * b + c fuse.
// Spelling out the instructions prevents both. The CPU harness brings its own versions.
#ifdef __CUDA_ARCH__
__device__ inline float add(float a, float b) {
  asm("add.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ inline float mul(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ inline float sub(float a, float b) {
  asm("sub.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ inline float divide(float a, float b) {
  asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ inline double add(double a, double b) { return __dadd_rn(a, b); }
__device__ inline double mul(double a, double b) { return __dmul_rn(a, b); }
__device__ inline double sub(double a, double b) { return __dsub_rn(a, b); }
__device__ inline double divide(double a, double b) { return __ddiv_rn(a, b); }
__device__ inline double float_to_double(float x) {
  double y;
  asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x));
  return y;
}
__device__ inline float double_to_float(double x) {
  float y;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x));
  return y;
}
__device__ inline float half_to_float(short bits) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(bits));
  return y;
}
__device__ inline short float_to_half(float x) {
  short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

// widen(x) is x in the type that arithmetic on it uses: float, or double for double.
__device__ inline float widen(Half x) { return half_to_float(x.bits); }
__device__ inline float widen(BFloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
__device__ inline float widen(float x) { return x; }
__device__ inline double widen(double x) { return x; }
template <class T> using Wide = decltype(widen(T{}));

// narrow(x, out) rounds to nearest, ties to even.
__device__ inline void narrow(float x, float& out) { out = x; }
__device__ inline void narrow(double x, double& out) { out = x; }
__device__ inline void narrow(double x, float& out) { out = double_to_float(x); }
__device__ inline void narrow(float x, Half& out) { out.bits = float_to_half(x); }
__device__ inline void narrow(float x, BFloat16& out) {
  unsigned bits = __float_as_uint(x);
  out.bits = x != x ? 0x7fc0 : short((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Small side arrays (weights, draws) name their dtype at run time, so that each pairing of dtypes
// needs no kernel of its own. launch.py lists the formats in this order.
enum Format { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

__device__ inline double load(const void* array, i64 format, i64 i) {
  if (format == FLOAT64) return static_cast<const double*>(array)[i];
  if (format == FLOAT32) return float_to_double(static_cast<const float*>(array)[i]);
  if (format == FLOAT16) return float_to_double(widen(static_cast<const Half*>(array)[i]));
  return float_to_double(widen(static_cast<const BFloat16*>(array)[i]));
}

// In the type of the arithmetic, and without the slow detour through double where there is no need.
template <class Real>
__device__ Real load_as(const void* array, i64 format, i64 i) {
  if (format == (sizeof(Real) == 4 ? FLOAT32 : FLOAT64)) return static_cast<const Real*>(array)[i];
  Real x;
  narrow(load(array, format, i), x);
  return x;
}

__device__ inline void store(void* array, i64 format, i64 i, double x) {
  if (format == FLOAT64) narrow(x, static_cast<double*>(array)[i]);
  if (format == FLOAT32) narrow(x, static_cast<float*>(array)[i]);
  if (format == FLOAT16) narrow(double_to_float(x), static_cast<Half*>(array)[i]);
  if (format == BFLOAT16) narrow(double_to_float(x), static_cast<BFloat16*>(array)[i]);
}

__device__ inline void store(void* array, i64 format, i64 i, float x) {
  store(array, format, i, float_to_double(x));
}
