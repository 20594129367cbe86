/* What a kernel that was compiled for the host gets from the emulated GPU. */
#include <stdbool.h>
#include <stddef.h>

typedef struct {
    unsigned x, y, z;
} dim3;
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

/* The stand-in for nvcc adds one for each kernel, named with the suffix "_emulated". */
typedef struct {
    unsigned max_threads, argument_count;
    const size_t *argument_sizes;
    void (*call)(void **arguments);
} emu_kernel;

/* The bytes of unset memory. Split products redo sums that are NaN, which would hide a fault. */
enum { EMU_GARBAGE = 0x4b };

/* Ends the process, for what would be a fault or undefined on a GPU. */
__attribute__((noreturn)) void emu_fault(const char *what);

/* blocks.c */
void emu_run_grid(const emu_kernel *kernel, void **arguments, dim3 grid, dim3 block, size_t shared);
char *emu_shared_memory(void);
/* Whether any thread of the block voted yes. */
bool emu_barrier(bool vote);
/* Once a warp's live lanes are all here, `instruction` gets their requests; NULL for the others. */
void emu_collective(void (*instruction)(void **requests), void *request);
void emu_copy_async(void *to, const void *from, int bytes, bool present);
void emu_commit_copies(void);
void emu_await_copies(int pending);

/* warps.c */
typedef enum { EMU_TF32, EMU_FLOAT16, EMU_BFLOAT16 } emu_type;
void emu_shuffle(void *value, int bytes, int source_lane);
void emu_load_matrices(unsigned *to, const void *row, bool transposed);
void emu_mma(emu_type type, float *sums, const unsigned *a, unsigned b0, unsigned b1);
float emu_widen(unsigned short bits);
unsigned short emu_to_float16(float x);
