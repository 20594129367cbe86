// Combining the results of several threads, and of several blocks. The order is always the same.

namespace tp {

// The scratch memory starts with these counters, which are zero between kernels.
constexpr int COUNTERS = 1024;

struct Scratch {
  int *counters;
  void *partial;
};

// Whether this is the last to arrive of the blocks that share blockIdx.x. It then sees what all
// of them wrote. The whole block must call it.
TP_DEVICE bool arrives_last(int *counters) {
  __threadfence();
  __syncthreads();
  bool last = threadIdx.x == 0 && atomicAdd(counters + blockIdx.x, 1) == gridDim.y - 1;
  if (last) {
    counters[blockIdx.x] = 0;
    __threadfence();
  }
  return __syncthreads_or(last);
}

// Gives the total to each of a group's MEMBERS threads, which are STEP apart in the block.
template <int THREADS, int MEMBERS, int STEP, class T, class Combine>
TP_DEVICE T reduce_group(T value, Combine combine) {
  constexpr int SPAN = MEMBERS * STEP, IN_WARP = SPAN < 32 ? SPAN : 32;
#pragma unroll
  for (int gap = IN_WARP / 2; gap >= STEP; gap /= 2)
    value = combine(value, (T)__shfl_xor_sync(~0u, +value, gap));
  if constexpr (SPAN > 32 && MEMBERS > 1) {
    constexpr int APART = STEP < 32 ? 32 : STEP;
    T *shared = (T *)shared_memory();
    __syncthreads();
    shared[threadIdx.x] = value;
    __syncthreads();
    const T *first = shared + threadIdx.x / SPAN * SPAN + threadIdx.x % STEP;
    value = first[0];
#pragma unroll
    for (int at = APART; at < SPAN; at += APART) value = combine(value, first[at]);
  }
  return value;
}

// Adds in the totals of the other blocks of the grid's column. Only the last block, for which it
// returns true, gets them.
template <int THREADS, int MEMBERS, int STEP, class T, int N, class Combine>
TP_DEVICE bool reduce_blocks(T (&values)[N], T identity, Scratch scratch, Combine combine) {
  if (gridDim.y == 1) return true;
  constexpr int GROUPS = THREADS / MEMBERS;
  int member = threadIdx.x / STEP % MEMBERS;
  int group = STEP == 1 ? threadIdx.x / MEMBERS : threadIdx.x % STEP;
  volatile T *partial = (T *)scratch.partial + (blockIdx.x * GROUPS + group) * gridDim.y * N;
#pragma unroll
  for (int i = 0; i < N; i++)
    if (member == 0) partial[blockIdx.y * N + i] = values[i];
  if (!arrives_last(scratch.counters)) return false;
#pragma unroll
  for (int i = 0; i < N; i++) {
    T total = identity;
    for (int block = member; block < gridDim.y; block += MEMBERS)
      total = combine(total, (T)partial[block * N + i]);
    values[i] = reduce_group<THREADS, MEMBERS, STEP>(total, combine);
  }
  return true;
}

}  // namespace tp
