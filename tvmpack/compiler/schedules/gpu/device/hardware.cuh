// All the inline PTX. It needs no header of CUDA's, so NVRTC compiles it as nvcc does.

#define TP_DEVICE __device__ __forceinline__
#define TP_KERNEL(threads, resident) extern "C" __global__ __launch_bounds__(threads, resident) void

// Asynchronous copies, and the matrix instructions that we use.
#define TP_TENSOR_CORES (__CUDA_ARCH__ >= 800)
// Only data-centre GPUs do three TF32 products in less time than one in float32.
#define TP_FAST_TF32 (__CUDA_ARCH__ == 800 || (__CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1100))

namespace tp {

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

TP_DEVICE char *shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

// A kernel may be launched while the one before it still runs, and so must start with this.
TP_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// To global memory, in one instruction: the compiler would divide a plain store.
TP_DEVICE void write_word(uint4 *to, uint4 w) {
  asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w));
}
TP_DEVICE void write_word(uint2 *to, uint2 w) {
  asm volatile("st.global.v2.b32 [%0], {%1,%2};" ::"l"(__cvta_generic_to_global(to)), "r"(w.x),
               "r"(w.y));
}
template <class W> TP_DEVICE void write_word(W *to, W w) { *to = w; }

TP_DEVICE float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

TP_DEVICE float16 to_float16(float x) {
  float16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
}

#if TP_TENSOR_CORES
TP_DEVICE bfloat16 to_bfloat16(float x) {
  bfloat16 narrow;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
}

TP_DEVICE unsigned to_tf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

TP_DEVICE unsigned shared_address(const void *place) { return __cvta_generic_to_shared(place); }

// Writes zeros, and reads nothing, unless `present`.
template <int BYTES> TP_DEVICE void copy_async(void *to, const void *from, bool present) {
  unsigned address = shared_address(to), count = present ? BYTES : 0;
  if (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(count) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from),
                 "n"(BYTES), "r"(count) : "memory");
}

TP_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> TP_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four matrices of 8 rows of 16 bytes. Each lane names one row.
template <bool TRANSPOSED> TP_DEVICE void load_matrices(unsigned (&to)[4], const void *row) {
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
}

// A warp's 16 x 8 sums grow by 32 bytes of depth. The first argument only names the type.
#define TP_MMA(type, instruction)                                                               \
  TP_DEVICE void mma(type, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { \
    asm("mma.sync.aligned." instruction " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                            \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                        \
  }
TP_MMA(float, "m16n8k8.row.col.f32.tf32.tf32.f32")
TP_MMA(float16, "m16n8k16.row.col.f32.f16.f16.f32")
TP_MMA(bfloat16, "m16n8k16.row.col.f32.bf16.bf16.f32")
#endif

}  // namespace tp
