// The order of scores, with ties broken.

// An integer that orders as the float does, with both zeros equal. Comparing the floats
// themselves would take denormals for zero.
template <class Int>
__device__ Int signed_magnitude(Int bits, Int magnitude) {
  return bits < 0 ? -(bits & magnitude) : bits;
}
__device__ inline int order_key(Half x) { return signed_magnitude<int>(x.bits, 0x7fff); }
__device__ inline int order_key(BFloat16 x) { return signed_magnitude<int>(x.bits, 0x7fff); }
__device__ inline int order_key(float x) { return signed_magnitude(__float_as_int(x), 0x7fffffff); }
__device__ inline i64 order_key(double x) {
  return signed_magnitude(__double_as_longlong(x), 0x7fffffffffffffffLL);
}

// A score and its expert. A higher score comes first, and of equal scores the lower expert.
template <class Key>
struct Choice {
  Key key;
  int expert;

  __device__ bool before(Choice other) const {
    return key > other.key || (key == other.key && expert < other.expert);
  }
};
