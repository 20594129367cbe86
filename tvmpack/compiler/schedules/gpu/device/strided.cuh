// The runtime's own kernels. Their structs are as it has them.

struct tp_strides {
  long long shape[8], step[8];  // innermost first; steps in bytes
  long long count;
  int rank, item, outwards;
};

// Between a caller's strided tensor and dense memory.
TP_KERNEL(256, 1) tp_copy_strided(char *dense, char *strided, tp_strides layout) {
  tp_await_previous_kernel();
  for (long long i = blockIdx.x * 256ll + threadIdx.x; i < layout.count; i += gridDim.x * 256ll) {
    char *there = strided, *here = dense + i * layout.item;
    long long rest = i;
#pragma unroll
    for (int axis = 0; axis < 8; axis++)
      if (axis < layout.rank) {
        there += rest % layout.shape[axis] * layout.step[axis];
        rest /= layout.shape[axis];
      }
    char *to = layout.outwards ? there : here, *from = layout.outwards ? here : there;
    if (layout.item == 4 && (ulong)there % 4 == 0)
      *(int *)to = *(int *)from;
    else
      for (int byte = 0; byte < layout.item; byte++) to[byte] = from[byte];
  }
}

struct tp_padding {
  struct {
    char *to;
    long long length, rows, batches, row_step, batch_step;  // those along a row are in bytes
  } matrices[2];
};

// Copies two batches of matrices so that each row starts on 16 bytes.
TP_KERNEL(256, 1) tp_pad_rows(const char *left, const char *right, tp_padding padding) {
  tp_await_previous_kernel();
  auto m = blockIdx.y ? padding.matrices[1] : padding.matrices[0];
  ulong runs = (m.length + 15) / 16, count = runs * m.rows * m.batches;
  for (ulong i = blockIdx.x * 256ull + threadIdx.x; i < count; i += gridDim.x * 256ull) {
    ulong line = i / runs, batch = line / m.rows, start = (i - line * runs) * 16;
    const char *from = (blockIdx.y ? right : left) + batch * m.batch_step +
                       (line - batch * m.rows) * m.row_step + start;
    int bytes = min((long)(m.length - start), 16l);
    TP_RUN(uint, 4, uint4) run = {};
#pragma unroll
    for (int at = 0; at < 16; at += 4)
      if (((ulong)from | bytes) % 4 == 0)
        run.lane[at / 4] = at < bytes ? *(const unsigned *)(from + at) : 0;
      else
        run.lane[at / 4] = (at < bytes ? *(const ushort *)(from + at) : 0u) |
                           (at + 2 < bytes ? *(const ushort *)(from + at + 2) : 0u) << 16;
    TP_STORE(uint4, m.to + i * 16, run.word[0]);
  }
}

// Keeps the GPU busy for some 30 microseconds.
TP_KERNEL(256, 1) tp_pause(float *never, int steps) {
  float x = 1;
  for (int i = 0; i < steps && THREAD == 0; i++) x = x * 0.5f + 1;
  if (x < 0) *never = x;
}
