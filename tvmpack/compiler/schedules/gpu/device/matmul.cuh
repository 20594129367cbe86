// Matmul, batch matmul and convolution. A block computes one tile of the output, or with
// gridDim.y > 1 one part of its depth. The generated kernel says where elements come from and go.

namespace tp {

// A block's tile, a warp's tile, the warps that divide the depth, and the tiles in flight.
template <int ROWS_, int COLUMNS_, int DEPTH_, int WARP_ROWS_, int WARP_COLUMNS_, int SLICES_,
          int STAGES_>
struct Tile {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, DEPTH = DEPTH_, WARP_ROWS = WARP_ROWS_,
                       WARP_COLUMNS = WARP_COLUMNS_, SLICES = SLICES_, STAGES = STAGES_;
  static constexpr int DOWN = ROWS / WARP_ROWS, ACROSS = COLUMNS / WARP_COLUMNS;
  static constexpr int THREADS = 32 * DOWN * ACROSS * SLICES;
  static constexpr int SUMS_PITCH = COLUMNS + 8;
};

// `element(batch, line, k)` computes one. `address(line, k, present)` may clear `present`, for padding.
template <bool BY_DEPTH_, int LANES_, class Element, class Address> struct Side {
  static constexpr bool BY_DEPTH = BY_DEPTH_;
  static constexpr int LANES = LANES_;
  Element element;
  Address address;
};

template <bool BY_DEPTH, int LANES, class Element, class Address>
TP_DEVICE Side<BY_DEPTH, LANES, Element, Address> side(Element element, Address address) {
  return {element, address};
}

struct Place {
  int rows, columns, depth;  // of each product
  int batch, row, column;    // where the block's tile starts
};

template <class Tile> TP_DEVICE Place place_block(int rows, int columns, int depth) {
  unsigned across = (columns + Tile::COLUMNS - 1) / Tile::COLUMNS;
  unsigned down = (rows + Tile::ROWS - 1) / Tile::ROWS, line = blockIdx.x / across;
  return {rows, columns, depth, (int)(line / down), (int)(line % down * Tile::ROWS),
          (int)(blockIdx.x % across * Tile::COLUMNS)};
}

// Leaves the sums in shared memory, as [slice][row][SUMS_PITCH].
template <class Tile, Method METHOD, class T, class Sum, class L, class R>
TP_DEVICE void multiply_tile(Place place, L left, R right) {
  typedef Operand<T, Tile::ROWS, Tile::DEPTH, L::BY_DEPTH, L::LANES> Left;
  typedef Operand<T, Tile::COLUMNS, Tile::DEPTH, R::BY_DEPTH, R::LANES> Right;
  constexpr int STAGE = Left::SIZE + Right::SIZE, STEP = 32 / sizeof(T);
  constexpr int M = Tile::WARP_ROWS / 16, N = Tile::WARP_COLUMNS / 8;
  T *stages = (T *)shared_memory();
  int warp = threadIdx.x / 32, slice = warp / (Tile::DOWN * Tile::ACROSS);
  int row = warp / Tile::ACROSS % Tile::DOWN * Tile::WARP_ROWS;
  int column = warp % Tile::ACROSS * Tile::WARP_COLUMNS;
  if (Tile::SLICES == 1) slice = 0;

  unsigned turns = (place.depth + Tile::DEPTH - 1) / Tile::DEPTH;
  unsigned each = gridDim.y == 1 ? turns : (turns + gridDim.y - 1) / gridDim.y;
  int start = min(blockIdx.y * each, turns) * Tile::DEPTH;
  int stop = min(blockIdx.y * each + each, turns) * Tile::DEPTH;

  // The loop starts early, so that the first fetches need no code of their own.
  Sum sums[M][N][4] = {};
  constexpr int AHEAD = (Tile::STAGES - 1) * Tile::DEPTH;
  constexpr int STEPS = STEP * Tile::SLICES;
  int filling = 0, k = start - AHEAD;
  auto step = [&](int at) {
    const T *ready = stages + filling * STAGE;
    warp_step<METHOD, Left, Right>(sums, ready, ready + Left::SIZE, row, column, at + slice * STEP);
  };
#pragma unroll 1
  for (; k < stop; k += Tile::DEPTH) {
    if (k >= start) {
#if TP_TENSOR_CORES
      await_copies<Tile::STAGES - 2>();
#endif
      __syncthreads();
    }
    if (k + AHEAD < stop) {
      T *to = stages + filling * STAGE;
      Left::template fetch<Tile::THREADS>(to, left, place.batch, place.row, place.rows, k + AHEAD,
                                          place.depth);
      Right::template fetch<Tile::THREADS>(to + Left::SIZE, right, place.batch, place.column,
                                           place.columns, k + AHEAD, place.depth);
    }
#if TP_TENSOR_CORES
    commit_copies();
#endif
    filling = filling == Tile::STAGES - 1 ? 0 : filling + 1;
    if (k < start) continue;
    if (k + Tile::DEPTH - STEPS >= place.depth) break;
#pragma unroll
    for (int at = 0; at < Tile::DEPTH; at += STEPS) step(at);
  }
  // The last turn may be short.
#pragma unroll 1
  for (int at = 0; k < stop && k + at < place.depth; at += STEPS) step(at);

  __syncthreads();
  Sum *to = (Sum *)shared_memory() + column + threadIdx.x % 4 * 2 +
            (slice * Tile::ROWS + row + threadIdx.x % 32 / 4) * Tile::SUMS_PITCH;
#pragma unroll
  for (int i = 0; i < 2 * M; i++)
#pragma unroll
    for (int j = 0; j < N; j++)
      store<false>(to + i * 8 * Tile::SUMS_PITCH + j * 8,
                   Pack<Sum, 2>{{sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]}});
  __syncthreads();
}

template <class Sum, int N> TP_DEVICE void add_to(Pack<Sum, N> &total, Pack<Sum, N> more) {
#pragma unroll
  for (int i = 0; i < N; i++) total.lane[i] = add(total.lane[i], more.lane[i]);
}

// Each thread visits its own runs of LANES sums, such that a warp's are consecutive.
template <class Tile, int LANES, class Visit> TP_DEVICE void for_runs(Place place, Visit visit) {
  constexpr int ACROSS = Tile::COLUMNS / LANES, DOWN = Tile::THREADS / ACROSS;
  constexpr int TURNS = (Tile::ROWS + DOWN - 1) / DOWN;
  static_assert(Tile::THREADS % ACROSS == 0);
  int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * LANES;
  int rows = min(Tile::ROWS, place.rows - place.row);
  if (place.column + column >= place.columns) return;
#pragma unroll(TURNS < 4 ? TURNS : 4)
  for (int turn = 0; turn < TURNS; turn++, row += DOWN)
    if (row < rows) visit(row, column);
}

// `finish(batch, row, column, sums)` applies the epilogue to LANES sums, and stores them.
template <int LANES_, class Finish> struct Epilogue {
  static constexpr int LANES = LANES_;
  Finish finish;
};

template <int LANES, class Finish> TP_DEVICE Epilogue<LANES, Finish> epilogue(Finish finish) {
  return {finish};
}

// Splitting makes NaN of an infinite operand, and of one close to the largest float32. Such sums
// are rare, and are done again this way.
template <class L, class R>
TP_DEVICE float plain_sum(L left, R right, Place place, int row, int column) {
  float sum = 0;
#pragma unroll 1
  for (int k = 0; k < place.depth && sum == sum; k++)
    sum = fmaf(convert<float>(left.element(place.batch, row, k)),
               convert<float>(right.element(place.batch, column, k)), sum);
  return sum;
}

// Takes the sums that `multiply_tile` left.
template <class Tile, Method METHOD, class Sum, bool DIVIDED, class L, class R, class E>
TP_DEVICE void finish_tile(Place place, Scratch scratch, L left, R right, E epilogue) {
  constexpr int AREA = Tile::ROWS * Tile::COLUMNS, LANES = E::LANES;
  Sum *shared = (Sum *)shared_memory();
  auto block_sums = [&](int row, int column) {
    Pack<Sum, LANES> sums = load<LANES>(shared + row * Tile::SUMS_PITCH + column);
#pragma unroll
    for (int slice = 1; slice < Tile::SLICES; slice++)
      add_to(sums, load<LANES>(shared + (slice * Tile::ROWS + row) * Tile::SUMS_PITCH + column));
    return sums;
  };
  bool divided = DIVIDED && gridDim.y > 1;
  Sum *partial = (Sum *)scratch.partial + blockIdx.x * gridDim.y * AREA;
  if (divided) {
    for_runs<Tile, LANES>(place, [&](int row, int column) {
      store(partial + blockIdx.y * AREA + row * Tile::COLUMNS + column, block_sums(row, column));
    });
    if (!arrives_last(scratch.counters)) return;
  }

  auto all_sums = [&](int row, int column) {
    if (!divided) return block_sums(row, column);
    Pack<Sum, LANES> sums = {};
#pragma unroll 4
    for (int part = 0; part < gridDim.y; part++)
      add_to(sums, load<LANES>(partial + part * AREA + row * Tile::COLUMNS + column));
    return sums;
  };
  // It stays 0 unless a sum is infinite or NaN.
  float suspect = 0;
  for_runs<Tile, LANES>(place, [&](int row, int column) {
    Pack<Sum, LANES> sums = all_sums(row, column);
    if constexpr (METHOD == SPLIT_TF32)
#pragma unroll
      for (int i = 0; i < LANES; i++) suspect = fmaf(sums.lane[i], 0, suspect);
    epilogue.finish(place.batch, place.row + row, place.column + column, sums);
  });

  if constexpr (METHOD == SPLIT_TF32) {
    constexpr int ACROSS = Tile::COLUMNS / LANES;
    int column = place.column + threadIdx.x % ACROSS * LANES;
    int stop = suspect == 0 ? 0 : min(place.rows, place.row + Tile::ROWS);
#pragma unroll 1
    for (int row = place.row + threadIdx.x / ACROSS; row < stop; row += Tile::THREADS / ACROSS) {
      Pack<Sum, LANES> sums = all_sums(row - place.row, column - place.column);
#pragma unroll
      for (int i = 0; i < LANES; i++)
        if (sums.lane[i] * 0 != 0) sums.lane[i] = plain_sum(left, right, place, row, column + i);
      epilogue.finish(place.batch, row, column, sums);
    }
  }
}

}  // namespace tp
