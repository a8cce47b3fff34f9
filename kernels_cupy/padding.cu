// Grouping whose sizes the host knows beforehand, and dropping by score, which builds on it.
#include "common.cuh"
#include "order.cuh"
#include "ranking.cuh"

// ---- Grouping padded to whole blocks of rows ----

// ends[e] is the row at which expert e's padded rows stop. One block; a thread takes a run of them.
template <class Id>
__global__ void padded_ends(const Id* counts, i64 n_expert, i64 block_size, Id* ends) {
  __shared__ Id run_totals[BLOCK];
  auto padded = [&](i64 e) { return (counts[e] + block_size - 1) / block_size * block_size; };
  const i64 run = (n_expert + BLOCK - 1) / BLOCK;
  const i64 begin = threadIdx.x * run, end = min(begin + run, n_expert);
  Id total = 0;
  for (i64 expert = begin; expert < end; expert++) ends[expert] = total += padded(expert);
  run_totals[threadIdx.x] = total;
  __syncthreads();  // every run has its total
  total = 0;
  for (int earlier = 0; earlier < threadIdx.x; earlier++) total += run_totals[earlier];
  for (i64 expert = begin; expert < end; expert++) ends[expert] += total;
}

template <class Id>
__device__ i64 start_of(const Id* ends, i64 expert) {
  return expert ? ends[expert - 1] : 0;
}

// Writes the rows of `pos` that hold a slot.
template <class Id>
__global__ void place_slots(const Id* ids, i64 n_slot, i64 tile_size, i64 n_expert,
                            const unsigned* table, const Id* ends, Id* pos, Status* status) {
  __shared__ u64 next[WINDOW];
  const Share share(n_slot, tile_size, n_expert);
  skip_earlier_tiles(ids, share, n_expert, table, next, [&](i64 e) { return start_of(ends, e); });
  hand_out(ids, share, n_expert, next, status, [&](i64 slot, i64, u64 row) { pos[row] = slot; });
}

// Writes the other rows, and each block's expert. A thread for each row.
template <class Id>
__global__ void pad(const Id* __restrict__ counts, const Id* __restrict__ ends, i64 n_expert,
                    i64 n_row, i64 block_size, Id* pos, Id* block_experts) {
  const i64 row = global_thread();
  if (row >= n_row) return;
  i64 expert = 0;  // a binary search for the first that ends after the row
  for (i64 limit = n_expert; expert < limit;) {
    const i64 middle = (expert + limit) / 2;
    if (ends[middle] > row) {
      limit = middle;
    } else {
      expert = middle + 1;
    }
  }
  const bool unused = expert == n_expert;
  if (unused || row >= start_of(ends, expert) + counts[expert]) pos[row] = DROPPED;
  if (row % block_size == 0) block_experts[row / block_size] = unused ? DROPPED : expert;
}

// ---- Dropping by score ----

// Where an expert's capacity runs out: the key of the best score that does not fit, and how many
// scores with that same key still do.
struct Cut {
  u64 key, ties;
};

// A radix select among key_of(0) to key_of(n - 1), of which there must be more than `capacity`.
// Each pass settles 8 more bits of the cut, from the top, with a thread for each of their values.
template <class KeyOf>
__device__ Cut find_cut(i64 n, u64 capacity, int n_pass, KeyOf key_of) {
  static_assert(BLOCK == 1 << 8);
  __shared__ unsigned counts[BLOCK];
  __shared__ Cut found;
  Cut cut = {0, capacity};
  for (int shift = 56; shift >= 64 - 8 * n_pass; shift -= 8) {
    counts[threadIdx.x] = 0;
    __syncthreads();  // the counts are zero
#pragma unroll 4
    for (i64 i = threadIdx.x; i < n; i += BLOCK) {
      const u64 digit = (key_of(i) ^ cut.key) >> shift;  // large, if the settled bits differ
      if (digit < BLOCK) atomicAdd(&counts[digit], 1u);
    }
    __syncthreads();  // the digits are counted
    u64 above = 0;
    for (int digit = threadIdx.x + 1; digit < BLOCK; digit++) above += counts[digit];
    if (above <= cut.ties && cut.ties < above + counts[threadIdx.x]) {
      found = {cut.key | u64(threadIdx.x) << shift, cut.ties - above};
    }
    __syncthreads();  // one thread has found the cut's digit
    cut = found;
  }
  return cut;
}

// How many of the block's threads before this one vote yes. `total` gets how many do in all.
__device__ inline unsigned votes_before(bool vote, unsigned& total) {
  __shared__ unsigned by_warp[WARPS];
  const unsigned votes = __ballot_sync(ALL_LANES, vote);
  __syncthreads();  // nobody still reads the last call's votes
  if (lane_id() == 0) by_warp[threadIdx.x / WARP] = __popc(votes);
  __syncthreads();  // every warp has voted
  unsigned before = __popc(votes & ((1u << lane_id()) - 1));
  total = 0;
  for (int warp = 0; warp < WARPS; warp++) {
    if (warp < threadIdx.x / WARP) before += by_warp[warp];
    total += by_warp[warp];
  }
  return before;
}

// A block for each expert, whose slots lie in order in `pos`. `pruned` starts as a copy of the ids.
template <class Id>
__global__ void prune_gate_by_score(const Id* __restrict__ pos, const Id* ends, const void* scores,
                                    i64 scores_format, const i64* capacity, Id* pruned,
                                    Status* status) {
  const i64 expert = blockIdx.x, n = ends[expert] - start_of(ends, expert);
  const Id* slots = pos + start_of(ends, expert);
  auto score = [&](i64 i) { return load(scores, scores_format, slots[i]); };
  if (capacity[expert] < 0) complain(status);
  for (i64 i = threadIdx.x; status && i < n; i += BLOCK) {
    if (score(i) != score(i)) complain(status);
  }
  if (u64(n) <= u64(capacity[expert])) return;

  // As a double, a narrower score ends in zeros, which need no pass.
  const int n_pass = scores_format == FLOAT64 ? 8 : scores_format == FLOAT32 ? 5 : 3;
  auto key_of = [&](i64 i) { return u64(order_key(score(i))) ^ 1ULL << 63; };
  const Cut cut = find_cut(n, capacity[expert], n_pass, key_of);
  u64 earlier_ties = 0;
  for (i64 first = 0; first < n; first += BLOCK) {
    const i64 i = first + threadIdx.x;
    const u64 key = i < n ? key_of(i) : 0;
    unsigned ties;
    const u64 rank = earlier_ties + votes_before(i < n && key == cut.key, ties);
    const bool fits = key > cut.key || (key == cut.key && rank < cut.ties);
    if (i < n && !fits) pruned[slots[i]] = DROPPED;
    earlier_ties += ties;
  }
}
