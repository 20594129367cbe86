// Takes the place of the functions in the schedules' device/hardware.cuh.

namespace tp {

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

inline char *shared_memory() { return emu_shared_memory(); }
inline void await_previous_kernel() {}
template <class W> void write_word(W *to, W w) { *to = w; }
inline float widen(float16 x) { return emu_widen(x.bits); }
inline float16 to_float16(float x) { return {emu_to_float16(x)}; }

#if TP_TENSOR_CORES
inline bfloat16 to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x), kept = bits >> 16, lost = bits & 0xffff;
  return {(unsigned short)(x != x ? 0x7fff : kept + (lost + kept % 2 > 0x8000))};
}

inline unsigned to_tf32(float x) {
  return x != x ? 0x7fffe000 : (__float_as_uint(x) + 0x1000) & 0xffffe000;
}

template <int BYTES> void copy_async(void *to, const void *from, bool present) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  emu_copy_async(to, from, BYTES, present);
}
inline void commit_copies() { emu_commit_copies(); }
template <int PENDING> void await_copies() { emu_await_copies(PENDING); }

template <bool TRANSPOSED> void load_matrices(unsigned (&to)[4], const void *row) {
  emu_load_matrices(to, row, TRANSPOSED);
}

constexpr emu_type type_of(float) { return EMU_TF32; }
constexpr emu_type type_of(float16) { return EMU_FLOAT16; }
constexpr emu_type type_of(bfloat16) { return EMU_BFLOAT16; }

template <class T>
void mma(T type, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  emu_mma(type_of(type), sums, a, b0, b1);
}
#endif

}  // namespace tp
