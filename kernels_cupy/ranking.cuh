// Counting slots by expert and ranking them, first come, first served: a stable counting sort.
//
// A block takes one tile of consecutive slots and one window of consecutive experts, so that any
// number of experts fits in shared memory. A slot's rank among those of its expert is the number
// in earlier tiles, plus those in earlier warps, plus those earlier in its own warp.
// Atomics only ever add up counts, so no result depends on their order.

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
