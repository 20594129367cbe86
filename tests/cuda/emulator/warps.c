/* The instructions that a warp's lanes do together, with the layouts of the PTX manual. */
#include <math.h>
#include <string.h>

#include "device.h"

static float as_float(unsigned bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

float emu_widen(unsigned short bits) {
    unsigned sign = (bits & 0x8000u) << 16, rest = (bits & 0x7fffu) << 13;
    if ((bits & 0x7c00) == 0x7c00)
        return as_float(sign | 0x7f800000 | rest);
    return as_float(sign | rest) * 0x1p112f;
}

unsigned short emu_to_float16(float x) {
    int sign = signbit(x) ? 0x8000 : 0;
    if (!(fabsf(x) < 65520))
        return x == x ? sign | 0x7c00 : 0x7fff;
    int exponent = fabsf(x) < 0x1p-14f ? -14 : ilogbf(x);
    return sign | (((exponent + 14) << 10) + (int)rintf(ldexpf(fabsf(x), 10 - exponent)));
}

static void require_all(void **requests) {
    for (int lane = 0; lane < 32; lane++)
        if (!requests[lane])
            emu_fault("a matrix instruction lacks some of its lanes");
}

typedef struct {
    char given[8], received[8];
    int source;
} shuffle_request;

static void shuffle(void **requests) {
    for (int lane = 0; lane < 32; lane++) {
        shuffle_request *own = requests[lane], *source = own ? requests[own->source] : NULL;
        if (source)
            memcpy(own->received, source->given, 8);
        else if (own)
            memset(own->received, 0xff, 8);
    }
}

void emu_shuffle(void *value, int bytes, int source_lane) {
    shuffle_request request = {.source = source_lane % 32};
    memcpy(request.given, value, (size_t)bytes);
    emu_collective(shuffle, &request);
    memcpy(value, request.received, (size_t)bytes);
}

typedef struct {
    unsigned *to;
    const unsigned short *row;
    bool transposed;
} load_request;

static void load_matrices(void **requests) {
    require_all(requests);
    for (int lane = 0; lane < 32; lane++) {
        load_request *own = requests[lane];
        for (int matrix = 0; matrix < 4; matrix++) {
            unsigned pair[2];
            for (int half = 0; half < 2; half++) {
                int down = lane / 4, across = lane % 4 * 2 + half;
                load_request *namer = requests[8 * matrix + (own->transposed ? across : down)];
                pair[half] = namer->row[own->transposed ? down : across];
            }
            own->to[matrix] = pair[0] | pair[1] << 16;
        }
    }
}

void emu_load_matrices(unsigned *to, const void *row, bool transposed) {
    if ((size_t)row % 16)
        emu_fault("a row for ldmatrix is misaligned");
    emu_collective(load_matrices, &(load_request){to, row, transposed});
}

typedef struct {
    emu_type type;
    float *sums;
    const unsigned *a;
    unsigned b[2];
} mma_request;

/* A register holds two steps of depth. For TF32 the second is zero. */
static void unpack(emu_type type, unsigned bits, double *pair) {
    if (type == EMU_TF32)
        pair[0] = as_float(bits & 0xffffe000), pair[1] = 0;
    else if (type == EMU_BFLOAT16)
        pair[0] = as_float(bits << 16), pair[1] = as_float(bits & 0xffff0000);
    else
        pair[0] = emu_widen(bits & 0xffff), pair[1] = emu_widen(bits >> 16);
}

static float towards_zero(double sum) {
    float nearest = (float)sum;
    unsigned bits;
    memcpy(&bits, &nearest, sizeof bits);
    return as_float(bits - (isfinite(nearest) & (fabs(nearest) > fabs(sum))));
}

static void mma(void **requests) {
    require_all(requests);
    double a[16][16], b[8][16];
    for (int lane = 0; lane < 32; lane++) {
        mma_request *own = requests[lane];
        for (int i = 0; i < 4; i++)
            unpack(own->type, own->a[i], &a[lane / 4 + i % 2 * 8][lane % 4 * 2 + i / 2 * 8]);
        for (int i = 0; i < 2; i++)
            unpack(own->type, own->b[i], &b[lane / 4][lane % 4 * 2 + i * 8]);
    }
    for (int lane = 0; lane < 32; lane++) {
        float *sums = ((mma_request *)requests[lane])->sums;
        double grown[4] = {sums[0], sums[1], sums[2], sums[3]};
        for (int k = 0; k < 16; k++)
            for (int i = 0; i < 4; i++)
                grown[i] += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
        for (int i = 0; i < 4; i++)
            sums[i] = towards_zero(grown[i]);
    }
}

void emu_mma(emu_type type, float *sums, const unsigned *a, unsigned b0, unsigned b1) {
    emu_collective(mma, &(mma_request){type, sums, a, {b0, b1}});
}
