// The runtime's own kernel: it copies between a caller's strided tensor and dense memory.

struct tp_strides {
  long long shape[8], step[8];  // innermost first; steps in bytes
  long long count;
  int rank, item, outwards;
};

TP_KERNEL(256, 1) tp_copy_strided(char *dense, char *strided, tp_strides layout) {
  tp::await_previous_kernel();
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
    if (layout.item == 4 && (tp::uint64)there % 4 == 0)
      *(int *)to = *(int *)from;
    else
      for (int byte = 0; byte < layout.item; byte++) to[byte] = from[byte];
  }
}
