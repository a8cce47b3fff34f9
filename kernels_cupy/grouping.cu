// Counting slots by expert and ranking them, first come, first served: a stable counting sort.
//
// A block takes one tile of consecutive slots and one window of consecutive experts, so that any
// number of experts fits in shared memory. A slot's rank among those of its expert is the number
// in earlier tiles, plus those in earlier warps of its tile, plus those earlier in its warp.
// Atomics only ever add up counts, so no result depends on their order.
#include "common.cuh"

constexpr int WINDOW = 1024;  // experts to a block; grouping.py has the same figure
constexpr int BATCH = 8;      // loads that a thread has in flight

// One block's share of the work.
struct Share {
  i64 tile, n_tile, begin, end;  // slots [begin, end) are tile number `tile`
  i64 first_expert;
  int n_bin;

  __device__ Share(i64 n_slot, i64 tile_size, i64 n_expert) {
    n_tile = max((n_slot + tile_size - 1) / tile_size, 1LL);
    tile = blockIdx.x % n_tile;
    begin = tile * tile_size;
    end = min(begin + tile_size, n_slot);
    first_expert = blockIdx.x / n_tile * WINDOW;
    n_bin = min(n_expert - first_expert, i64(WINDOW));
  }

  // The expert's place in this block's window, or -1.
  __device__ int bin(i64 id) const {
    return id >= first_expert && id < first_expert + n_bin ? id - first_expert : -1;
  }
};

// Calls visit(slot, id) for slots [begin, end), `stride` at a time, of which this thread takes
// number `offset`. Threads past the end come along with a dropped id, to keep warps whole.
template <class Id, class Visit>
__device__ void sweep(const Id* __restrict__ ids, i64 begin, i64 end, int offset, int stride,
                      Visit visit) {
  for (i64 base = begin; base < end; base += BATCH * stride) {
    Id batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      i64 slot = base + i * stride + offset;
      batch[i] = slot < end ? ids[slot] : DROPPED;
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (base + i * stride < end) visit(base + i * stride + offset, batch[i]);
    }
  }
}

// The whole block counts slots [begin, end) into `counts`, in shared memory.
template <class Id>
__device__ void histogram(const Id* ids, i64 begin, i64 end, const Share& share, unsigned* counts) {
  for (int bin = threadIdx.x; bin < share.n_bin; bin += BLOCK) counts[bin] = 0;
  __syncthreads();  // the counts are zero
  sweep(ids, begin, end, threadIdx.x, BLOCK, [&](i64, Id id) {
    if (int bin = share.bin(id); bin >= 0) atomicAdd(&counts[bin], 1u);
  });
  __syncthreads();  // the counts are complete
}

__device__ inline void accumulate(int* total, unsigned n) { atomicAdd(total, int(n)); }
__device__ inline void accumulate(i64* total, unsigned n) {
  atomicAdd(reinterpret_cast<u64*>(total), u64(n));
}

// With more than one tile, `totals` must start at zero.
template <class Id>
__global__ void number_count(const Id* ids, i64 n_slot, i64 tile_size, i64 n_expert, Id* totals) {
  __shared__ unsigned counts[WINDOW];
  Share share(n_slot, tile_size, n_expert);
  histogram(ids, share.begin, share.end, share, counts);
  for (int bin = threadIdx.x; bin < share.n_bin; bin += BLOCK) {
    Id* total = &totals[share.first_expert + bin];
    if (share.n_tile == 1) *total = counts[bin];
    else if (counts[bin]) accumulate(total, counts[bin]);
  }
}

// table[tile, expert] is how many of the tile's slots chose the expert.
template <class Id>
__global__ void count_tiles(const Id* ids, i64 n_slot, i64 tile_size, i64 n_expert,
                            unsigned* table) {
  __shared__ unsigned counts[WINDOW];
  Share share(n_slot, tile_size, n_expert);
  histogram(ids, share.begin, share.end, share, counts);
  for (int bin = threadIdx.x; bin < share.n_bin; bin += BLOCK) {
    table[share.tile * n_expert + share.first_expert + bin] = counts[bin];
  }
}

// Calls ranked(slot, expert, rank) for each of the block's slots, and totalled(expert, count) once
// for each expert. With no `table`, each block counts the earlier tiles itself: for a small input
// that is quicker than a launch of count_tiles.
template <class Id, class Ranked, class Totalled>
__device__ void rank_slots(const Id* ids, const Share& share, i64 n_expert,
                           const unsigned* __restrict__ table, Status* status, Ranked ranked,
                           Totalled totalled) {
  __shared__ i64 before_tile[WINDOW];
  __shared__ unsigned recount[WINDOW];
  __shared__ unsigned seen[WARPS][WINDOW];  // first each warp's counts, then its next ranks
  const int warp = threadIdx.x / WARP, lane = lane_id();
  const i64 span = (share.end - share.begin + BLOCK - 1) / BLOCK * WARP;
  const i64 begin = share.begin + warp * span, end = min(begin + span, share.end);

  if (!table) histogram(ids, 0, share.begin, share, recount);
  for (int bin = lane; bin < share.n_bin; bin += WARP) seen[warp][bin] = 0;
  __syncwarp();  // this warp's counts are zero
  sweep(ids, begin, end, lane, WARP, [&](i64, Id id) {
    if (int bin = share.bin(id); bin >= 0) atomicAdd(&seen[warp][bin], 1u);
    if (id < DROPPED || id >= n_expert) complain(status);
  });
  __syncthreads();  // every warp has counted

  // An exclusive scan for each expert: over the earlier tiles, then over this tile's warps.
  for (int bin = threadIdx.x; bin < share.n_bin; bin += BLOCK) {
    i64 expert = share.first_expert + bin, before = table ? 0 : recount[bin];
    if (table) {
#pragma unroll 16
      for (int tile = 0; tile < share.tile; tile++) before += table[tile * n_expert + expert];
    }
    before_tile[bin] = before;
    unsigned running = 0;
    for (int w = 0; w < WARPS; w++) {
      unsigned count = seen[w][bin];
      seen[w][bin] = running;
      running += count;
    }
    if (share.tile == share.n_tile - 1) totalled(expert, before + running);
  }
  __syncthreads();  // the scan is complete

  sweep(ids, begin, end, lane, WARP, [&](i64 slot, Id id) {
    int bin = share.bin(id);
    unsigned peers = __match_any_sync(ALL_LANES, bin);  // the lanes that chose the same expert
    int ahead = __popc(peers & ((1u << lane) - 1));
    unsigned next = bin >= 0 ? seen[warp][bin] : 0;
    __syncwarp();  // all peers have read the counter
    if (bin >= 0 && ahead == 0) seen[warp][bin] = next + __popc(peers);
    __syncwarp();  // the counter has moved on
    if (bin >= 0) ranked(slot, id, before_tile[bin] + next + ahead);
  });
}

// `pos` has room for every slot, and status->size says how much of it is the result.
template <class Id, class Count>
__global__ void assign_pos(const Id* ids, i64 n_slot, i64 tile_size, i64 n_expert,
                           const unsigned* table, const Count* __restrict__ cum_count,
                           Count* __restrict__ pos, Status* status) {
  // Unsigned, so that absurd counts wrap round and fail the checks below.
  auto start = [&](i64 expert) { return expert ? u64(cum_count[expert - 1]) : 0; };
  if (global_thread() == 0) status->size = min(start(n_expert), u64(n_slot));
  rank_slots(
      ids, Share(n_slot, tile_size, n_expert), n_expert, table, status,
      [&](i64 slot, i64 expert, i64 rank) {
        if (u64 place = start(expert) + rank; place < u64(n_slot)) pos[place] = slot;
      },
      [&](i64 expert, i64 count) {
        if (start(expert) + count != start(expert + 1)) complain(status);
      });
}

template <class Id, class Count>
__global__ void prune_gate_by_capacity(const Id* ids, i64 n_slot, i64 tile_size, i64 n_expert,
                                       const unsigned* table, const Count* __restrict__ quota,
                                       Id* __restrict__ pruned, Status* status) {
  Share share(n_slot, tile_size, n_expert);
  rank_slots(
      ids, share, n_expert, table, status,
      [&](i64 slot, i64 expert, i64 rank) {
        pruned[slot] = rank < quota[expert] ? expert : DROPPED;
      },
      [&](i64 expert, i64) {
        if (quota[expert] < 0) complain(status);
      });
  if (share.first_expert > 0) return;
  // A slot without an expert lies in no window, so the first one sees to it.
  sweep(ids, share.begin, share.end, threadIdx.x, BLOCK, [&](i64 slot, Id id) {
    if (slot < share.end && !within(id, n_expert)) pruned[slot] = DROPPED;
  });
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
    u64 used_before = __shfl_up_sync(ALL_LANES, used, 1);
    if (worker < n_worker) granted[worker * n_expert + expert] = used - (lane_id() ? used_before : 0);
    left -= __shfl_sync(ALL_LANES, used, WARP - 1);
  }
}
