// Moving rows between token order and expert order.
//
// The work goes token by token, through the inverse of `pos`. So every row crosses the memory bus
// once, and every sum is a gather in slot order, with no atomics.
#include "common.cuh"

constexpr int DEPTH = 4;  // packs that a lane has in flight; moving.py has the same figure

// N elements that move as one access: 16 bytes where the rows' alignment allows.
template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T element[N];
};

// inverse[slot] becomes one more than the slot's row. It starts at zero, which stands for none.
// A row that no slot owns would be written by nobody, so it is zeroed here if `rows` is given.
template <class Id>
__global__ void invert(const Id* pos, i64 n_row, i64 n_slot, u64* inverse, void* rows,
                       i64 row_bytes, Status* status) {
  const i64 row = global_thread(), slot = row < n_row ? pos[row] : DROPPED;
  const bool owned = within(slot, n_slot) && atomicExch(&inverse[slot], u64(row) + 1) == 0;
  if (!owned && slot != DROPPED) complain(status);
  if (!rows) return;
  unsigned blank = __ballot_sync(ALL_LANES, row < n_row && !owned);
  for (; blank; blank &= blank - 1) {
    char* bytes = static_cast<char*>(rows) + (row - lane_id() + __ffs(blank) - 1) * row_bytes;
    for (i64 i = lane_id(); i < row_bytes; i += WARP) bytes[i] = 0;
  }
}

// A warp's share of the work: up to DEPTH * WARP consecutive packs of one token.
struct Piece {
  i64 token, first, n_pack;

  __device__ Piece(i64 n_pack) : n_pack(n_pack) {
    i64 pieces = (n_pack + DEPTH * WARP - 1) / (DEPTH * WARP);
    token = global_warp() / pieces;
    first = global_warp() % pieces * (DEPTH * WARP) + lane_id();
  }

  template <class P>
  __device__ void read(const void* __restrict__ array, i64 row, P (&packs)[DEPTH]) const {
    const P* from = static_cast<const P*>(array) + row * n_pack;
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      packs[i] = first + i * WARP < n_pack ? from[first + i * WARP] : P{};
    }
  }

  template <class P>
  __device__ void write(void* __restrict__ array, i64 row, const P (&packs)[DEPTH]) const {
    P* to = static_cast<P*>(array) + row * n_pack;
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      if (first + i * WARP < n_pack) to[first + i * WARP] = packs[i];
    }
  }
};

// Only bytes move, so T says nothing about the dtype.
template <class T, int N>
__global__ void permute(const void* x, const u64* __restrict__ inverse, i64 n_token, i64 topk,
                        i64 n_pack, void* rows) {
  const Piece piece(n_pack);
  if (piece.token >= n_token) return;
  Pack<T, N> packs[DEPTH];
  piece.read(x, piece.token, packs);
  for (i64 slot = piece.token * topk; slot < (piece.token + 1) * topk; slot++) {
    if (inverse[slot]) piece.write(rows, inverse[slot] - 1, packs);
  }
}

// Null `weights` count as ones, which makes this the gradient of permute.
template <class T, int N>
__global__ void combine(const T* rows, const u64* __restrict__ inverse, const void* weights,
                        i64 weights_format, i64 n_token, i64 topk, i64 n_pack, T* combined) {
  const Piece piece(n_pack);
  if (piece.token >= n_token) return;
  Pack<T, N> packs[DEPTH];
  Wide<T> sums[DEPTH * N] = {};
  for (i64 slot = piece.token * topk; slot < (piece.token + 1) * topk; slot++) {
    if (!inverse[slot]) continue;
    piece.read(rows, inverse[slot] - 1, packs);
    Wide<T> weight = 1;
    if (weights) narrow(load(weights, weights_format, slot), weight);
#pragma unroll
    for (int i = 0; i < DEPTH * N; i++) {
      sums[i] = add(sums[i], mul(weight, widen(packs[i / N].element[i % N])));
    }
  }
#pragma unroll
  for (int i = 0; i < DEPTH * N; i++) narrow(sums[i], packs[i / N].element[i % N]);
  piece.write(combined, piece.token, packs);
}

// A warp for each slot. A token's slots are neighbours, so they find its gradient in the cache.
template <class T, int N>
__global__ void combine_grad(const T* __restrict__ grad, const T* __restrict__ rows,
                             const u64* inverse, const void* weights, i64 weights_format,
                             i64 n_slot, i64 topk, i64 n_pack, T* __restrict__ rows_grad,
                             void* weights_grad) {
  using P = Pack<T, N>;
  const i64 slot = global_warp();
  if (slot >= n_slot) return;
  Wide<T> weight, dot = 0;
  if (inverse[slot]) {
    narrow(load(weights, weights_format, slot), weight);
    const i64 token = slot / topk, row = inverse[slot] - 1;
#pragma unroll 2
    for (i64 column = lane_id(); column < n_pack; column += WARP) {
      const P upstream = reinterpret_cast<const P*>(grad)[token * n_pack + column];
      P pack = reinterpret_cast<const P*>(rows)[row * n_pack + column];
#pragma unroll
      for (int i = 0; i < N; i++) {
        dot = add(dot, mul(widen(upstream.element[i]), widen(pack.element[i])));
        narrow(mul(weight, widen(upstream.element[i])), pack.element[i]);
      }
      reinterpret_cast<P*>(rows_grad)[row * n_pack + column] = pack;
    }
  }
  for (int step = WARP / 2; step > 0; step /= 2) {
    dot = add(dot, __shfl_xor_sync(ALL_LANES, dot, step));
  }
  if (lane_id() == 0) store(weights_grad, weights_format, slot, dot);
}
