// The fused gate: score, bias, group limit, top-k, renormalise and scale. And its gradient.
//
// A choice can turn on the last bit of a score, and CUDA's exp does not round as NumPy's does. So
// this file uses only +, -, * and /, in the same order as simmesh/moe/routing/gating.py.
#include "common.cuh"
#include "order.cuh"

constexpr int ROOM = 21;  // keys in shared memory for each lane: odd, so teams use different banks

// ---- e to the x ----

// The Taylor series of e^x from the term of degree POWER on, by Horner's rule.
template <int DEGREE, int POWER = 0, i64 FACTORIAL = 1, class Real>
__device__ Real series(Real x) {
  constexpr Real coefficient = 1.0 / FACTORIAL;
  if constexpr (POWER == DEGREE) {
    return coefficient;
  } else {
    return add(mul(series<DEGREE, POWER + 1, FACTORIAL * (POWER + 1)>(x), x), coefficient);
  }
}

// 2^n, for the integer n in the low bits of `x`.
__device__ inline float two_to_the(float x) {
  return __uint_as_float((__float_as_uint(x) + 127) << 23);
}
__device__ inline double two_to_the(double x) {
  return __longlong_as_double((u64(__double_as_longlong(x)) + 1023) << 52);
}

// For x <= 0. It is 2^n * e^rest, where ln 2 comes in two parts to keep `rest` accurate.
template <class Real>
__device__ Real exponential(Real x) {
  constexpr bool SINGLE = sizeof(Real) == 4;
  constexpr Real LOWEST = SINGLE ? -87 : -708;
  constexpr Real ROUNDER = SINGLE ? 0x1.8p23 : 0x1.8p52;  // adding it leaves no bits for a fraction
  constexpr Real LOG2_E = 1.4426950408889634;
  constexpr Real LN2_HIGH = 0.693145751953125, LN2_LOW = 1.4286068203094173e-06;
  const Real shifted = add(mul(x, LOG2_E), ROUNDER), n = sub(shifted, ROUNDER);
  const Real rest = sub(sub(x, mul(n, LN2_HIGH)), mul(n, LN2_LOW));
  const Real power = mul(series<SINGLE ? 7 : 13>(rest), two_to_the(shifted));
  return order_key(x) < order_key(LOWEST) ? 0 : power;
}

template <class Real>
__device__ bool is_finite(Real x) {
  return order_key(sub(x, x)) == 0;
}

// ---- One token ----

// The neighbouring lanes, a power of two, that share a token. Its functions need the whole warp.
struct Team {
  int size, member;
  i64 token;

  __device__ Team(int size)
      : size(size), member(threadIdx.x & (size - 1)), token(global_thread() >> __popc(size - 1)) {}

  // Every member gets the members' values merged, half with half.
  template <class Value, class Merge>
  __device__ Value reduce(Value value, Merge merge) const {
    for (int step = size / 2; step > 0; step /= 2) {
      value = merge(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    return value;
  }

  template <class Int>
  __device__ Int largest(Int value) const {
    return reduce(value, [](Int a, Int b) { return max(a, b); });
  }

  // Calls visit(choice) for the best `k` of `n` keys, in order, and returns the last.
  template <class Key, class Visit>
  __device__ Choice<Key> best(const Key* keys, int n, int k, Visit visit) const {
    Choice<Key> previous = {HIGHEST<Key>, -1};
#pragma unroll 1
    for (int place = 0; place < k; place++) {
      Choice<Key> best = {-HIGHEST<Key> - 1, 0};
#pragma unroll 4
      for (int i = member; i < n; i += size) {
        const Choice<Key> choice = {keys[i], i};
        if (previous.before(choice) && choice.key > best.key) best = choice;
      }
      const Key key = largest(best.key);
      previous = {key, -largest(best.key == key ? -best.expert : -n)};  // the lowest at a tie
      visit(previous);
    }
    return previous;
  }
};

// A token's score for each expert. It is cheaper to work one out again than to keep it.
template <class T>
struct Scores {
  using Real = Wide<T>;
  const T* logits;
  bool softmax;
  Real largest = 0, total = 0;  // the softmax's shift and its denominator

  __device__ Scores(const T* logits, int n_expert, bool softmax, Team team, Status* status)
      : logits(logits), softmax(softmax) {
    using Key = decltype(order_key(Real{}));
    Key top = -HIGHEST<Key>;
    bool any_nan = false;
#pragma unroll 8
    for (int expert = team.member; expert < n_expert; expert += team.size) {
      any_nan |= logit(expert) != logit(expert);
      top = max(top, order_key(logit(expert)));
    }
    if (softmax) {
      largest = value_of(team.largest(top));
#pragma unroll 2
      for (int expert = team.member; expert < n_expert; expert += team.size) {
        total = add(total, exponential(sub(logit(expert), largest)));
      }
      total = team.reduce(total, [](Real a, Real b) { return add(a, b); });
    }
    if (any_nan || !is_finite(largest)) complain(status);
  }

  __device__ Real logit(i64 expert) const { return widen(logits[expert]); }

  __device__ Real operator()(i64 expert) const {
    const Real x = logit(expert), one = 1;
    const bool direct = softmax || order_key(x) < 0;  // else the sigmoid is 1 / (1 + e^-x)
    const Real power = exponential(direct ? sub(x, largest) : sub(Real(0), x));
    return divide(direct ? power : one, softmax ? total : add(one, power));
  }
};

// ---- The gate ----

// Sinks the keys of all experts but those of the best groups, which get key_of(expert).
// The groups' own keys go after the experts'.
template <class Key, class KeyOf>
__device__ void limit_to_groups(Key* keys, int n_expert, int n_group, int topk_group,
                                int group_best, Team team, KeyOf key_of) {
  const int size = n_expert / n_group;
  Key* group_keys = keys + n_expert;
  __syncwarp();  // the experts' keys are complete
  for (int group = 0; group < n_group; group++) {
    decltype(value_of(Key{})) sum = 0;
    team.best(keys + group * size, size, group_best,
              [&](Choice<Key> choice) { sum = add(sum, value_of(choice.key)); });
    if (team.member == 0) group_keys[group] = order_key(sum);
  }
  __syncwarp();  // the groups' keys are complete
  const Choice<Key> last = team.best(group_keys, n_group, topk_group, [](Choice<Key>) {});
  for (int group = 0; group < n_group; group++) {
    const bool kept = !last.before({group_keys[group], group});
    const int end = (group + 1) * size;
    for (int expert = group * size + team.member; expert < end; expert += team.size) {
      keys[expert] = kept ? key_of(expert) : -HIGHEST<Key>;
    }
  }
  __syncwarp();  // the other groups are out
}

// A token's keys lie in shared memory, or in `overflow` if that is given.
template <class T>
__global__ void topk_gate(const T* __restrict__ logits, i64 n_token, int n_expert, int team_size,
                          int softmax, int renormalize, double scale, int k, const void* bias,
                          i64 bias_format, int n_group, int topk_group, int group_best,
                          void* overflow, T* weights, i64* ids, Status* status) {
  using Real = Wide<T>;
  using Key = decltype(order_key(Real{}));
  __shared__ Key room[BLOCK * ROOM];
  const Team team(team_size);
  Key* keys = overflow ? static_cast<Key*>(overflow) + team.token * (i64(n_expert) + n_group)
                       : room + (threadIdx.x - team.member) * ROOM;
  // A team past the end repeats the last token, because shuffles need the whole warp.
  const bool spare = team.token >= n_token;
  const T* row = logits + min(team.token, n_token - 1) * n_expert;
  const Scores<T> score(row, n_expert, softmax, team, status);

  // With no bias, experts are ranked by their logits, which order as the exact scores do.
  const bool limited = topk_group < n_group;
#pragma unroll 2
  for (int expert = team.member; expert < n_expert; expert += team.size) {
    const Real shift = bias ? load_as<Real>(bias, bias_format, expert) : 0;
    if (!is_finite(shift)) complain(status);
    keys[expert] = order_key(bias || limited ? add(score(expert), shift) : score.logit(expert));
  }
  if (limited) {
    limit_to_groups(keys, n_expert, n_group, topk_group, group_best, team, [&](int expert) {
      return bias ? keys[expert] : order_key(score.logit(expert));
    });
  }

  // The members take the places in turn, and each reads back only the ids that it wrote.
  int place = 0;
  Real total = 0, factor;
  team.best(keys, n_expert, k, [&](Choice<Key> choice) {
    if (renormalize) total = add(total, score(choice.expert));
    if (!spare && place % team.size == team.member) ids[team.token * k + place] = choice.expert;
    place++;
  });
  if (spare) return;
  if (order_key(total) == 0) total = 1;
  narrow(scale, factor);
  for (i64 slot = team.token * k + team.member; slot < (team.token + 1) * k; slot += team.size) {
    narrow(mul(divide(score(ids[slot]), total), factor), weights[slot]);
  }
}

template <class T>
__global__ void topk_gate_grad(const T* __restrict__ logits, i64 n_token, int n_expert,
                               int team_size, int softmax, int renormalize, double scale, i64 k,
                               const i64* __restrict__ ids, const void* grad, i64 grad_format,
                               T* __restrict__ logits_grad, Status* status) {
  using Real = Wide<T>;
  const Team team(team_size);
  const T* row = logits + min(team.token, n_token - 1) * n_expert;
  const Scores<T> score(row, n_expert, softmax, team, status);
  if (team.token >= n_token) return;

  const i64 begin = team.token * k, end = begin + k;
  Real total = 0, dot = 0, factor;
  narrow(scale, factor);
  auto upstream = [&](i64 slot) { return mul(load_as<Real>(grad, grad_format, slot), factor); };
#pragma unroll 1
  for (i64 slot = begin; slot < end; slot++) {
    if (ids[slot] < DROPPED || ids[slot] >= n_expert) complain(status);
    if (renormalize && within(ids[slot], n_expert)) total = add(total, score(ids[slot]));
  }
  if (order_key(total) == 0) total = 1;
#pragma unroll 1
  for (i64 slot = begin; slot < end; slot++) {
    if (!within(ids[slot], n_expert)) continue;
    dot = add(dot, mul(upstream(slot), divide(score(ids[slot]), total)));
  }

#pragma unroll 1
  for (int expert = team.member; expert < n_expert; expert += team.size) {
    const Real own = score(expert);
    Real sum = 0;
#pragma unroll 1
    for (i64 slot = begin; slot < end; slot++) {
      if (ids[slot] != expert) continue;
      // The gradient of the score's logarithm: no tiny score is ever divided by.
      const Real log_grad = mul(sub(upstream(slot), renormalize ? dot : 0), divide(own, total));
      sum = add(sum, softmax ? log_grad : mul(log_grad, sub(Real(1), own)));
    }
    if (softmax && !renormalize) sum = sub(sum, mul(own, dot));
    narrow(sum, logits_grad[team.token * n_expert + expert]);
  }
}
