// One side of a matrix product, on its way from global through shared memory into registers.
// A "line" is a row of the left side or a column of the right.

namespace tp {

// LANES elements are copied at a time, along the depth if BY_DEPTH and else across the lines.
// With LANES = 0 each element is computed, because it is no plain copy.
template <class T, int LINES, int DEPTH, bool BY_DEPTH, int LANES> struct Operand {
  // The padding spreads the rows of a fragment over all the banks.
  static constexpr int PITCH = BY_DEPTH ? DEPTH + 16 / sizeof(T) : LINES + (sizeof(T) > 1 ? 8 : 16);
  static constexpr int SIZE = PITCH * (BY_DEPTH ? LINES : DEPTH);

  static TP_DEVICE int at(int line, int k) { return BY_DEPTH ? line * PITCH + k : k * PITCH + line; }

  // Lines past the end repeat the last, and their sums are dropped. Depth past the end is zeros.
  template <int THREADS, class Side>
  static TP_DEVICE void fetch(T *tile, Side side, int batch, int first_line, int lines, int first_k,
                              int depth) {
    constexpr int STEP = LANES ? LANES : 1, ACROSS = (BY_DEPTH ? DEPTH : LINES) / STEP;
    constexpr int CHUNKS = LINES * DEPTH / STEP, TURNS = (CHUNKS + THREADS - 1) / THREADS;
    static_assert(THREADS % ACROSS == 0);
    int inner = threadIdx.x % ACROSS * STEP, outer = threadIdx.x / ACROSS;
    if (CHUNKS < THREADS && threadIdx.x >= CHUNKS) return;
    constexpr bool ASYNC = TP_TENSOR_CORES && LANES * sizeof(T) >= 4;
    // Plain loads of a batch are in flight together. More would take the registers of the sums.
    constexpr int MOST = ASYNC || sizeof(T) * STEP > 4 ? 8 : 16, BATCH = TURNS < MOST ? TURNS : MOST;
    static_assert(TURNS % BATCH == 0);
#pragma unroll 1
    for (int first = 0; first < TURNS; first += BATCH) {
      Pack<T, STEP> loaded[BATCH];
      T *to = tile + (outer + first * (THREADS / ACROSS)) * PITCH + inner;
#pragma unroll
      for (int turn = 0; turn < BATCH; turn++) {
        int along = outer + (first + turn) * (THREADS / ACROSS);
        int line = min(first_line + (BY_DEPTH ? along : inner), lines - (BY_DEPTH ? 1 : STEP));
        int k = first_k + (BY_DEPTH ? inner : along);
        bool present = k < depth;
        if constexpr (LANES == 0) {
          loaded[turn].lane[0] = present ? side.element(batch, line, k) : T{};
        } else {
          const T *from = side.address(line, k, present);
#if TP_TENSOR_CORES
          if constexpr (ASYNC)
            copy_async<STEP * sizeof(T)>(to + turn * (THREADS / ACROSS) * PITCH, from, present);
          else
#endif
            loaded[turn] = present ? load<STEP>(from) : Pack<T, STEP>{};
        }
      }
#pragma unroll
      for (int turn = 0; turn < BATCH && !ASYNC; turn++)
        store<false>(to + turn * (THREADS / ACROSS) * PITCH, loaded[turn]);
    }
  }

#if TP_TENSOR_CORES
  // 16 lines by 32 bytes of depth, in the order of mma's left side. As its right side, registers
  // 0 and 2 are the first 8 lines, and 1 and 3 the rest.
  static TP_DEVICE void fragment(unsigned (&to)[4], const T *tile, int line, int k) {
    int lane = threadIdx.x % 32;
    if constexpr (BY_DEPTH) {
      load_matrices<false>(to, tile + at(line + lane % 16, k + lane / 16 * (16 / sizeof(T))));
    } else if constexpr (sizeof(T) == 2) {
      load_matrices<true>(to, tile + at(line + lane / 8 % 2 * 8, k + lane / 16 * 8 + lane % 8));
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++)
        to[i] = __float_as_uint(tile[at(line + i % 2 * 8 + lane / 4, k + i / 2 * 4 + lane % 4)]);
    }
  }
#endif

  template <int N> static TP_DEVICE Pack<T, N> run(const T *tile, int line, int k) {
    if constexpr (BY_DEPTH) return load<N>(tile + at(line, k));
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; i++) pack.lane[i] = tile[at(line, k + i)];
    return pack;
  }
};

}  // namespace tp
