// Counting slots by expert and ranking them, first come, first served: a stable counting sort.
//
// A block takes one tile of consecutive slots and one window of consecutive experts, so that any
// number of experts fits in shared memory. A slot's rank among those of its expert is the number
// in earlier tiles, plus those in earlier warps, plus those earlier in its own warp.
// Atomics only ever add up counts, so no result depends on their order.
#include "common.cuh"

constexpr int WINDOW = 1024;  // experts to a block; grouping.py has the same figure
constexpr int BATCH = 8;      // ids that a thread holds at a time
constexpr int CHUNK = BATCH * BLOCK;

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
    u64 place = u64(id) - first_expert;
    return place < u64(n_bin) ? int(place) : -1;
  }
};

// Calls visit(bin, expert) for the window's experts. A bin always falls to the same thread.
template <class Visit>
__device__ void for_each_bin(const Share& share, Visit visit) {
#pragma unroll 1
  for (int bin = threadIdx.x; bin < share.n_bin; bin += BLOCK) visit(bin, share.first_expert + bin);
}

// Each warp holds BATCH * WARP consecutive slots of the chunk that starts at `chunk`.
__device__ inline i64 slot_of(i64 chunk, int i) {
  return chunk + (threadIdx.x / WARP * BATCH + i) * WARP + lane_id();
}

// Slots from `end` on count as dropped, which keeps warps whole.
template <class Id>
__device__ void read_batch(const Id* __restrict__ ids, i64 chunk, i64 end, Id (&batch)[BATCH]) {
#pragma unroll
  for (int i = 0; i < BATCH; i++) {
    batch[i] = slot_of(chunk, i) < end ? ids[slot_of(chunk, i)] : DROPPED;
  }
}

// The block counts slots [begin, end) into `counts`, in shared memory.
template <class Id>
__device__ void histogram(const Id* ids, i64 begin, i64 end, const Share& share, unsigned* counts) {
  for_each_bin(share, [&](int bin, i64) { counts[bin] = 0; });
  __syncthreads();  // the counts are zero
#pragma unroll 1
  for (i64 chunk = begin; chunk < end; chunk += CHUNK) {
    Id batch[BATCH];
    read_batch(ids, chunk, end, batch);
#pragma unroll
    for (Id id : batch) {
      if (int bin = share.bin(id); bin >= 0) atomicAdd(&counts[bin], 1u);
    }
  }
  __syncthreads();  // the counts are complete
}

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

// Sets next[bin] to start(expert) plus the expert's slots in earlier tiles. With no `table`, the
// block counts those itself: for a small input that is quicker than another launch.
template <class Id, class Start>
__device__ void skip_earlier_tiles(const Id* ids, const Share& share, i64 n_expert,
                                   const unsigned* __restrict__ table, u64* next, Start start) {
  __shared__ unsigned recount[WINDOW];
  if (!table) histogram(ids, 0, share.begin, share, recount);
  for_each_bin(share, [&](int bin, i64 expert) {
    u64 sum = start(expert) + (table ? 0 : recount[bin]);
    const int n_earlier = table ? share.tile : 0;
#pragma unroll 16
    for (int tile = 0; tile < n_earlier; tile++) sum += table[tile * n_expert + expert];
    next[bin] = sum;
  });
}

// How many slots of this bin the warp has met before this lane's. Counts them in `seen`.
__device__ inline unsigned rank_in_warp(int bin, unsigned short* seen) {
  const unsigned peers = __match_any_sync(ALL_LANES, bin);  // the lanes with the same expert
  const unsigned ahead = __popc(peers & ((1u << lane_id()) - 1));
  const unsigned before = bin >= 0 ? seen[bin] : 0;
  __syncwarp();  // all peers have read the counter
  if (bin >= 0 && ahead == 0) seen[bin] = before + __popc(peers);
  __syncwarp();  // the counter has moved on
  return before + ahead;
}

// Hands out next[bin], next[bin] + 1, ... to the tile's slots in order: ticket(slot, expert, n).
// All warps work on one chunk, so that writes for an expert fill a cache line before it is evicted.
template <class Id, class Ticket>
__device__ void hand_out(const Id* ids, const Share& share, i64 n_expert, u64* next,
                         Status* status, Ticket ticket) {
  __shared__ unsigned short seen[WARPS][WINDOW];  // each warp's counts, then those before it
  __shared__ u64 first[WINDOW];                   // the chunk's first ticket
  unsigned short* mine = seen[threadIdx.x / WARP];
#pragma unroll 1
  for (i64 chunk = share.begin; chunk < share.end; chunk += CHUNK) {
    Id batch[BATCH];
    unsigned rank[BATCH];
    read_batch(ids, chunk, share.end, batch);
#pragma unroll 1
    for (int bin = lane_id(); bin < share.n_bin; bin += WARP) mine[bin] = 0;
    __syncwarp();  // this warp's counts are zero
#pragma unroll
    for (int i = 0; i < BATCH; i++) rank[i] = rank_in_warp(share.bin(batch[i]), mine);
    __syncthreads();  // every warp has counted

    for_each_bin(share, [&](int bin, i64) {
      unsigned running = 0;
      for (int warp = 0; warp < WARPS; warp++) {
        unsigned count = seen[warp][bin];
        seen[warp][bin] = running;
        running += count;
      }
      first[bin] = next[bin];
      next[bin] += running;
    });
    __syncthreads();  // the scan is complete

    bool invalid = false;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      int bin = share.bin(batch[i]);
      if (bin >= 0) ticket(slot_of(chunk, i), batch[i], first[bin] + mine[bin] + rank[i]);
      invalid |= batch[i] < DROPPED || batch[i] >= n_expert;
    }
    if (invalid) complain(status);
    __syncwarp();  // this warp is done with its counts
  }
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
