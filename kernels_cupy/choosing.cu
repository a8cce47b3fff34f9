// Choosing experts by score.
#include "common.cuh"
#include "order.cuh"

// `team` neighbouring lanes (a power of two) share a token. Each round finds the best choice that
// comes after the previous round's, so nothing is struck out and -inf needs no special care.
template <class T>
__global__ void topk(const T* __restrict__ scores, i64 n_token, int n_expert, i64 k, int team,
                     T* values, i64* indices, Status* status) {
  using Key = decltype(order_key(T{}));
  const int member = threadIdx.x & (team - 1);
  const i64 token = global_thread() >> __popc(team - 1);
  // A team past the end repeats the last token, because shuffles need the whole warp.
  const T* row = scores + min(token, n_token - 1) * n_expert;

  bool any_nan = false;
#pragma unroll 8
  for (int expert = member; expert < n_expert; expert += team) {
    any_nan |= widen(row[expert]) != widen(row[expert]);
  }
  if (any_nan) complain(status);

  Choice<Key> previous = {HIGHEST<Key>, -1};
  for (i64 place = 0; place < k; place++) {
    Choice<Key> best = {-HIGHEST<Key> - 1, 0};
#pragma unroll 8
    for (int expert = member; expert < n_expert; expert += team) {
      Choice<Key> choice = {order_key(row[expert]), expert};
      if (previous.before(choice) && choice.key > best.key) best = choice;
    }
    for (int step = team / 2; step > 0; step /= 2) {
      Choice<Key> rival = {__shfl_xor_sync(ALL_LANES, best.key, step),
                           __shfl_xor_sync(ALL_LANES, best.expert, step)};
      if (rival.before(best)) best = rival;
    }
    if (member == 0 && token < n_token) {
      values[token * k + place] = row[best.expert];
      indices[token * k + place] = best.expert;
    }
    previous = best;
  }
}

// A thread for each slot; `scores_grad` starts at zero. Should a token name an expert twice, the
// earlier slot writes the sum.
template <class T, class Id>
__global__ void topk_grad(const T* grad, const Id* indices, i64 n_slot, i64 k, i64 n_expert,
                          T* scores_grad, Status* status) {
  const i64 slot = global_thread(), token = slot / k;
  if (slot >= n_slot || indices[slot] == DROPPED) return;
  const i64 expert = indices[slot];
  if (!within(expert, n_expert)) return complain(status);
  Wide<T> sum = 0;
  for (i64 other = token * k; other < (token + 1) * k; other++) {
    if (indices[other] != expert) continue;
    if (other < slot) return;
    sum = add(sum, widen(grad[other]));
  }
  narrow(sum, scores_grad[token * n_expert + expert]);
}

template <class Id>
__global__ void random_routing(const Id* ids, const void* values, i64 values_format,
                               const void* probs, i64 probs_format, i64 n_token, Id* routed,
                               Status* status) {
  const i64 slot = global_thread();
  if (slot >= 2 * n_token) return;
  double value = load(values, values_format, slot), prob = load(probs, probs_format, slot / 2);
  if (ids[slot] < DROPPED || value != value || prob != prob) complain(status);
  bool drop = slot % 2 == 1 && order_key(add(value, value)) < order_key(prob);
  routed[slot] = drop ? DROPPED : ids[slot];
}
