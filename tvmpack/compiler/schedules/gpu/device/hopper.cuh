// Products of plain 16-bit matrices on sm_90 alone, whose copy engine fetches whole tiles and whose
// tensor cores read them from shared memory. A block stays for many tiles of the output. One warp
// fetches ahead, and two groups of four warps each multiply and finish 64 of a tile's rows.

namespace tp::hopper {

// A matrix as the driver describes it to the copy engine.
struct alignas(64) Map { uint64 opaque[16]; };

// A box is 64 lines by 64 of depth, with the 128 bytes of its inner axis swizzled.
constexpr int BOX = 64, BOX_BYTES = BOX * BOX * 2, ROWS = 128, SUMS_PITCH = 72;

TP_DEVICE void make_barrier(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

TP_DEVICE void arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

TP_DEVICE void expect(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

TP_DEVICE void await(unsigned barrier, unsigned parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               " @!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

// What lies outside the matrix arrives as zeros.
TP_DEVICE void fetch_box(unsigned to, const Map *map, int inner, int outer, int batch,
                         unsigned barrier) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to), "l"(map), "r"(inner), "r"(outer),
               "r"(batch), "r"(barrier) : "memory");
}

template <bool BY_DEPTH, bool BATCHED> struct Matrix {
  const Map *map;

  // Where the depth is innermost, the map's own box has all the lines.
  template <int LINES>
  TP_DEVICE void fetch(unsigned to, int batch, int line, int k, unsigned barrier) const {
    if (BY_DEPTH) return fetch_box(to, map, k, line, BATCHED ? batch : 0, barrier);
#pragma unroll
    for (int box = 0; box < LINES / BOX; box++)
      fetch_box(to + box * BOX_BYTES, map, line + box * BOX, k, BATCHED ? batch : 0, barrier);
  }

  // For wgmma: the address, the distances between boxes and between 8 rows, and the swizzle.
  static TP_DEVICE uint64 describe(unsigned tile, int step) {
    uint64 start = (tile + step * (BY_DEPTH ? 32 : 16 * 128)) % (1 << 18) / 16;
    return start | (uint64)(BY_DEPTH ? 1 : BOX_BYTES / 16) << 16 | 64ull << 32 | 1ull << 62;
  }
};

// A warp's 16 rows go through shared memory 64 columns at a time, so that its stores are whole
// lines. A run of 8 has its halves apart, where neither writing nor reading has bank conflicts.
template <int COLUMNS, class E>
TP_DEVICE void finish_rows(float (&sums)[COLUMNS / 2], float *staged, Place place, E epilogue) {
  constexpr int LANES = E::LANES, TURNS = 32 / LANES;
  int lane = threadIdx.x % 32;
  auto at = [](int column) {
    return LANES == 8 ? column / 8 * 4 + column / 4 % 2 * 36 + column % 4 : column;
  };
#pragma unroll
  for (int first = 0; first < COLUMNS; first += 64) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16; i++) {
      float *to = staged + (lane / 4 + i % 2 * 8) * SUMS_PITCH + at(lane % 4 * 2) + at(i / 2 * 8);
      *(float2 *)to = make_float2(sums[first / 2 + 2 * i], sums[first / 2 + 2 * i + 1]);
    }
    __syncwarp();
#pragma unroll(LANES == 8 ? 4 : 2)
    for (int turn = 0; turn < TURNS; turn++) {
      int run = turn * 32 + lane, row = run / (64 / LANES), column = run % (64 / LANES) * LANES;
      const float *from = staged + row * SUMS_PITCH + at(column);
      Pack<float, LANES> run_sums;
      if constexpr (LANES == 8) {
        Pack<float, 4> halves[2] = {load<4>(from), load<4>(from + 36)};
        memcpy(&run_sums, halves, sizeof run_sums);
      } else {
        run_sums = load<LANES>(from);
      }
      row += place.row, column += place.column + first;
      if (row < place.rows && column < place.columns)
        epilogue.finish(place.batch, row, column, run_sums);
    }
  }
}

// `multiply(sums, left, right, keep)` is the wgmma for 16 of depth. `finish(apply)` gives `apply`
// the epilogue to use.
template <int COLUMNS, int STAGES, class L, class R, class Multiply, class Finish>
TP_DEVICE void matmul(int batches, int rows, int columns, int depth, L left, R right,
                      Multiply multiply, Finish finish) {
  constexpr int LEFT_BYTES = ROWS / BOX * BOX_BYTES, STAGE = LEFT_BYTES + COLUMNS / BOX * BOX_BYTES;
  unsigned start = shared_address(shared_memory()), stages = (start + 1023) / 1024 * 1024;
  float *staged = (float *)(shared_memory() + (stages - start) + STAGES * STAGE);
  unsigned full = stages + STAGES * STAGE + ROWS * SUMS_PITCH * 4, empty = full + 8 * STAGES;
  int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; i++) make_barrier(full + 8 * i, 1), make_barrier(empty + 8 * i, 8);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  if (threadIdx.x == 256)
    asm volatile("prefetch.tensormap [%0]; prefetch.tensormap [%1];" ::"l"(left.map), "l"(right.map));
  __syncthreads();
  await_previous_kernel();

  unsigned across = (columns + COLUMNS - 1) / COLUMNS, down = (rows + ROWS - 1) / ROWS;
  unsigned tiles = batches * down * across, stage = 0, parity = 0;
  auto advance = [&] {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  };
  auto place_of = [&](unsigned tile) {
    unsigned line = tile / across;
    return Place{rows, columns, depth, (int)(line / down), (int)(line % down * ROWS),
                 (int)(tile % across * COLUMNS)};
  };
  if (warp == 8) {
    for (unsigned tile = blockIdx.x; tile < tiles && threadIdx.x == 256; tile += gridDim.x) {
      Place place = place_of(tile);
      for (int k = 0; k < depth; k += BOX, advance()) {
        unsigned to = stages + stage * STAGE, filled = full + 8 * stage;
        await(empty + 8 * stage, parity ^ 1);
        expect(filled, STAGE);
        left.template fetch<ROWS>(to, place.batch, place.row, k, filled);
        right.template fetch<COLUMNS>(to + LEFT_BYTES, place.batch, place.column, k, filled);
      }
    }
    return;
  }

  for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    float sums[COLUMNS / 2];
    unsigned previous = 0;
    for (int k = 0; k < depth; k += BOX, advance()) {
      unsigned ready = stages + stage * STAGE;
      await(full + 8 * stage, parity);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int step = 0; step < 4; step++)
        multiply(sums, L::describe(ready + warp / 4 * BOX_BYTES, step),
                 R::describe(ready + LEFT_BYTES, step), k > 0 || step > 0);
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (k > 0 && threadIdx.x % 32 == 0) arrive(empty + 8 * previous);
      previous = stage;
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    // The compiler must not read the sums before they are there.
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) asm volatile("" : "+f"(sums[i]));
    if (threadIdx.x % 32 == 0) arrive(empty + 8 * previous);
    Place place = place_of(tile);
    place.row += warp * 16;
    finish([&](auto epilogue) {
      finish_rows<COLUMNS>(sums, staged + warp * 16 * SUMS_PITCH, place, epilogue);
    });
  }
}

}  // namespace tp::hopper
