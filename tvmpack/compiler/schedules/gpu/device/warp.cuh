// A warp's share of a matrix product, for one step of 32 bytes of depth.
// Its sums are M x N pieces of 16 x 8, each spread over the lanes as mma has them.

namespace tp {

enum Method { PLAIN, TENSOR, TF32, SPLIT_TF32 };

template <class T, class Sum, bool EXACT> __host__ __device__ constexpr Method choose_method() {
  if (!TP_TENSOR_CORES || !same<Sum, float>) return PLAIN;
  return is_half<T> ? TENSOR : !EXACT ? TF32 : TP_FAST_TF32 ? SPLIT_TF32 : PLAIN;
}

template <class Left, class Right, class T, class Sum, int M, int N>
TP_DEVICE void plain_step(Sum (&sums)[M][N][4], const T *left, const T *right, int row, int column,
                          int k) {
  constexpr int RUN = sizeof(T) == 8 ? 2 : 4;
  row += threadIdx.x % 32 / 4, column += threadIdx.x % 4 * 2;
#pragma unroll 1
  for (int stop = k + 32 / sizeof(T); k < stop; k += RUN) {
    Pack<T, RUN> b[2 * N];
#pragma unroll
    for (int j = 0; j < 2 * N; j++) b[j] = Right::template run<RUN>(right, column + j / 2 * 8 + j % 2, k);
#pragma unroll
    for (int i = 0; i < 2 * M; i++) {
      Pack<T, RUN> a = Left::template run<RUN>(left, row + i * 8, k);
#pragma unroll
      for (int r = 0; r < RUN; r++)
#pragma unroll
        for (int j = 0; j < 2 * N; j++) {
          Sum &sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
          sum = multiply_add(convert<Sum>(a.lane[r]), convert<Sum>(b[j].lane[r]), sum);
        }
    }
  }
}

#if TP_TENSOR_CORES
// With SPLIT_TF32, `high` keeps 11 bits of each float32, and `low` gets most of the rest.
template <Method METHOD> TP_DEVICE void prepare(unsigned (&high)[4], unsigned (&low)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    float whole = __uint_as_float(high[i]);
    if constexpr (METHOD == TF32) high[i] = to_tf32(whole);
    if constexpr (METHOD == SPLIT_TF32) {
      high[i] = (high[i] + 0x1000u) & 0xffffe000u;
      low[i] = __float_as_uint(whole - __uint_as_float(high[i]));
    }
  }
}

template <Method METHOD, class Left, class Right, class T, int M, int N>
TP_DEVICE void tensor_step(float (&sums)[M][N][4], const T *left, const T *right, int row,
                           int column, int k) {
  unsigned b[N / 2][4], b_low[N / 2][4];
#pragma unroll
  for (int j = 0; j < N / 2; j++) {
    Right::fragment(b[j], right, column + j * 16, k);
    prepare<METHOD>(b[j], b_low[j]);
  }
#pragma unroll
  for (int i = 0; i < M; i++) {
    unsigned a[4], a_low[4];
    Left::fragment(a, left, row + i * 16, k);
    prepare<METHOD>(a, a_low);
    if constexpr (METHOD == SPLIT_TF32) {
      // Tensor cores round their sums towards zero. Each step therefore starts from nothing, and
      // is added outside them; else the error would grow in proportion to the depth.
      float step[N][4] = {};
#pragma unroll
      for (int j = 0; j < N; j++) mma(T{}, step[j], a_low, b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
#pragma unroll
      for (int j = 0; j < N; j++) mma(T{}, step[j], a, b_low[j / 2][j % 2], b_low[j / 2][j % 2 + 2]);
#pragma unroll
      for (int j = 0; j < N; j++) mma(T{}, step[j], a, b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
#pragma unroll
      for (int j = 0; j < N * 4; j++) sums[i][j / 4][j % 4] += step[j / 4][j % 4];
    } else {
#pragma unroll
      for (int j = 0; j < N; j++) mma(T{}, sums[i][j], a, b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
    }
  }
}
#endif

template <Method METHOD, class Left, class Right, class... Arguments>
TP_DEVICE void warp_step(Arguments &&...arguments) {
#if TP_TENSOR_CORES
  if constexpr (METHOD != PLAIN)
    tensor_step<METHOD, Left, Right>(arguments...);
  else
#endif
    plain_step<Left, Right>(arguments...);
}

}  // namespace tp
