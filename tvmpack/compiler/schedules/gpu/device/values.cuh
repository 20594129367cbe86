// Elements: their conversions and arithmetic, and moving several at once.

namespace tp {

typedef signed char int8;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned uint32;
typedef unsigned long long uint64;
typedef float float32;
typedef double float64;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_half = same<T, float16> || same<T, bfloat16>;
template <class T> constexpr bool is_float = same<T, float> || same<T, double>;

TP_DEVICE float widen(bfloat16 x) { return __uint_as_float((unsigned)x.bits << 16); }

#if !TP_TENSOR_CORES
TP_DEVICE bfloat16 to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x);
  return {(uint16)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
#endif

// As on the CPU, a float saturates at 32 or 64 bits, and a narrower integer then wraps around.
template <class To, class From> TP_DEVICE To convert(From x) {
  if constexpr (same<To, From>) return x;
  else if constexpr (is_half<From>) return convert<To>(widen(x));
  else if constexpr (same<To, float16>) return to_float16((float)x);
  else if constexpr (same<To, bfloat16>) return to_bfloat16((float)x);
  else if constexpr (same<To, bool>) return x != 0;
  else if constexpr (!is_float<From> || is_float<To>) return (To)x;
  else if constexpr (same<To, uint64>) return x > 0 ? (x < (From)0x1p64 ? (To)x : ~0ull) : 0;
  else {
    constexpr int64 top = same<To, int32> ? 0x7fffffff : 0x7fffffffffffffff;
    constexpr From edge = same<To, int32> ? 0x1p31 : 0x1p63;
    return (To)(x >= edge ? top : x > -edge ? (int64)x : x == x ? -top - 1 : 0);
  }
}

// Integers wrap around.
template <class T> TP_DEVICE T add(T a, T b) {
  if constexpr (is_float<T>) return a + b;
  else return (T)((uint64)a + (uint64)b);
}
template <class T> TP_DEVICE T sub(T a, T b) { return (T)((uint64)a - (uint64)b); }
template <class T> TP_DEVICE T mul(T a, T b) {
  if constexpr (is_float<T>) return a * b;
  else return (T)((uint64)a * (uint64)b);
}
template <class T> TP_DEVICE T neg(T a) { return sub((T)0, a); }
template <class T> TP_DEVICE T abs(T a) { return a > 0 ? a : neg(a); }

template <class T> TP_DEVICE T multiply_add(T a, T b, T c) {
  if constexpr (same<T, float>) return fmaf(a, b, c);
  else if constexpr (same<T, double>) return fma(a, b, c);
  else return add(mul(a, b), c);
}

// NaN wins.
template <class T> TP_DEVICE T max(T a, T b) { return b != b || a < b ? b : a; }
template <class T> TP_DEVICE T min(T a, T b) { return b != b || b < a ? b : a; }

// Where a kernel reports a fault, for the host to find later. The runtime has the same kinds.
struct Faults {
  int *status, node;
  TP_DEVICE void report(int kind) const { *(volatile int *)status = node * 4 + kind; }
  TP_DEVICE int64 checked(int64 position, int64 extent) const {
    if (position >= 0 && position < extent) return position;
    report(1);
    return 0;
  }
  template <class T> TP_DEVICE T divisor(T b) const {
    if (b == 0) report(2);
    return b == 0 ? 1 : b;
  }
};

template <class T> TP_DEVICE bool is_minus_one(T b) { return (T)-1 < (T)1 && b == (T)-1; }
template <class T> TP_DEVICE T div(T a, T b) { return is_minus_one(b) ? neg(a) : a / b; }
template <class T> TP_DEVICE T rem(T a, T b) { return is_minus_one(b) ? 0 : a % b; }
template <class T> TP_DEVICE T mod(T a, T b) {
  T rest = rem(a, b);
  return rest != 0 && (rest > 0) != (b > 0) ? rest + b : rest;
}
template <class T> TP_DEVICE T floor_div(T a, T b) { return a / b - (a % b < 0); }

// Consecutive elements, which move in as few instructions as 16 bytes at a time allow.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T lane[N];
};

template <int BYTES> struct Word { typedef uint4 type; };
template <> struct Word<8> { typedef uint2 type; };
template <> struct Word<4> { typedef uint32 type; };
template <> struct Word<2> { typedef uint16 type; };
template <> struct Word<1> { typedef uint8 type; };

template <int N, class T> TP_DEVICE Pack<T, N> load(const T *from) {
  typedef typename Word<sizeof(T) * N>::type W;
  W words[sizeof(T) * N / sizeof(W)];
#pragma unroll
  for (int i = 0; i < sizeof words / sizeof(W); i++) words[i] = ((const W *)from)[i];
  Pack<T, N> pack;
  memcpy(&pack, words, sizeof pack);
  return pack;
}

template <bool GLOBAL = true, int N, class T> TP_DEVICE void store(T *to, Pack<T, N> pack) {
  typedef typename Word<sizeof(T) * N>::type W;
  W words[sizeof(T) * N / sizeof(W)];
  memcpy(words, &pack, sizeof pack);
#pragma unroll
  for (int i = 0; i < sizeof words / sizeof(W); i++)
    if constexpr (GLOBAL) write_word((W *)to + i, words[i]);
    else ((W *)to)[i] = words[i];
}

TP_DEVICE bool on_16(const void *address) { return (uint64)address % 16 == 0; }

}  // namespace tp
