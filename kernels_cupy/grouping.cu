// Counting slots by expert, grouping them, and applying capacities.
#include "common.cuh"
#include "ranking.cuh"

__device__ inline void accumulate(int* total, unsigned n) { atomicAdd(total, int(n)); }
__device__ inline void accumulate(i64* total, unsigned n) {
  atomicAdd(reinterpret_cast<u64*>(total), u64(n));
}

// Counts into table[tile, expert] and into totals[expert]; either may be null. With more than one
// tile, the totals must start at zero.
template <class Id>
__global__ void count(const Id* ids, i64 n_slot, i64 tile_size, i64 n_expert, unsigned* table,
                      Id* totals) {
  __shared__ unsigned counts[WINDOW];
  const Share share(n_slot, tile_size, n_expert);
  histogram(ids, share.begin, share.end, share, counts);
  for_each_bin(share, [&](int bin, i64 expert) {
    if (table) table[share.tile * n_expert + expert] = counts[bin];
    if (totals && share.n_tile == 1) totals[expert] = counts[bin];
    if (totals && share.n_tile > 1 && counts[bin]) accumulate(&totals[expert], counts[bin]);
  });
}

// A cumulative sum by one block, in which each thread takes a run of counts.
template <class Count>
__global__ void running_total(const Count* counts, i64 n_expert, Count* cum_count) {
  __shared__ Count run_totals[BLOCK];
  const i64 run = (n_expert + BLOCK - 1) / BLOCK;
  const i64 begin = threadIdx.x * run, end = min(begin + run, n_expert);
  Count total = 0;
  for (i64 expert = begin; expert < end; expert++) total += counts[expert];
  run_totals[threadIdx.x] = total;
  __syncthreads();  // every run has its total
  total = 0;
  for (int earlier = 0; earlier < threadIdx.x; earlier++) total += run_totals[earlier];
  for (i64 expert = begin; expert < end; expert++) cum_count[expert] = total += counts[expert];
}

// `pos` has room for every slot, and status->size says how much of it is the result.
template <class Id, class Count>
__global__ void assign_pos(const Id* ids, i64 n_slot, i64 tile_size, i64 n_expert,
                           const unsigned* table, const Count* cum_count, Count* pos,
                           Status* status) {
  __shared__ u64 next[WINDOW];  // unsigned, so that absurd counts wrap round and fail the checks
  const Share share(n_slot, tile_size, n_expert);
  auto start = [&](i64 expert) { return expert ? u64(cum_count[expert - 1]) : 0; };
  if (global_thread() == 0) status->size = min(start(n_expert), u64(n_slot));
  skip_earlier_tiles(ids, share, n_expert, table, next, start);
  hand_out(ids, share, n_expert, next, status, [&](i64 slot, i64, u64 place) {
    if (place < u64(n_slot)) pos[place] = slot;
  });
  if (share.tile < share.n_tile - 1) return;
  for_each_bin(share, [&](int bin, i64 expert) {
    if (next[bin] != start(expert + 1)) complain(status);
  });
}

template <class Id, class Count>
__global__ void prune_gate_by_capacity(const Id* ids, i64 n_slot, i64 tile_size, i64 n_expert,
                                       const unsigned* table, const Count* __restrict__ quota,
                                       Id* __restrict__ pruned, Status* status) {
  __shared__ u64 next[WINDOW];
  const Share share(n_slot, tile_size, n_expert);
  skip_earlier_tiles(ids, share, n_expert, table, next, [](i64) { return 0ULL; });
  hand_out(ids, share, n_expert, next, status, [&](i64 slot, i64 expert, i64 rank) {
    pruned[slot] = rank < quota[expert] ? expert : DROPPED;
  });
  for_each_bin(share, [&](int, i64 expert) {
    if (quota[expert] < 0) complain(status);
  });
  if (share.first_expert > 0) return;
  // A slot without an expert lies in no window, so the first window sees to it.
  for (i64 slot = share.begin + threadIdx.x; slot < share.end; slot += BLOCK) {
    if (!within(ids[slot], n_expert)) pruned[slot] = DROPPED;
  }
}

// A warp for each expert scans the workers' requests. Sums stop at the capacity, so none overflows.
template <class Count, class Capacity>
__global__ void limit_by_capacity(const Count* asked, const Capacity* capacity, i64 n_expert,
                                  i64 n_worker, Count* granted, Status* status) {
  const i64 expert = global_warp();
  if (expert >= n_expert) return;
  if (capacity[expert] < 0) complain(status);
  u64 left = max(i64(capacity[expert]), 0LL);
  for (i64 base = 0; base < n_worker; base += WARP) {
    i64 worker = base + lane_id();
    i64 request = worker < n_worker ? asked[worker * n_expert + expert] : 0;
    if (request < 0) complain(status);
    u64 used = min(u64(max(request, 0LL)), left);
    for (int step = 1; step < WARP; step *= 2) {
      u64 earlier = __shfl_up_sync(ALL_LANES, used, step);
      if (lane_id() >= step) used = min(used + earlier, left);
    }
    u64 before = __shfl_up_sync(ALL_LANES, used, 1);
    if (worker < n_worker) granted[worker * n_expert + expert] = used - (lane_id() ? before : 0);
    left -= __shfl_sync(ALL_LANES, used, WARP - 1);
  }
}
