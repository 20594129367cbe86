/* Conversions between float and the 16-bit floats, which kernels hold as their bits. */
#ifndef TP_HALVES_H
#define TP_HALVES_H

#include "vectors.h"

static inline float from_bfloat16(uint16_t bits) {
    return BITS(float, uint32_t, (uint32_t)bits << 16);
}
static inline uint16_t to_bfloat16(float x) {
    uint32_t bits = BITS(uint32_t, float, x);
    return (uint16_t)((x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16);
}

#if defined(__F16C__)
#include <immintrin.h>
static inline float from_float16(uint16_t bits) { return _cvtsh_ss(bits); }
static inline uint16_t to_float16(float x) {
    return (uint16_t)_mm_cvtsi128_si32(_mm_cvtps_ph(_mm_set_ss(x), 0));
}
#elif defined(__aarch64__)
static inline float from_float16(uint16_t bits) { return BITS(__fp16, uint16_t, bits); }
static inline uint16_t to_float16(float x) { return BITS(uint16_t, __fp16, (__fp16)x); }
#else
static inline float from_float16(uint16_t bits) {
    uint32_t moved = (uint32_t)(bits & 0x7fff) << 13;
    float size = moved >= 0x7c00 << 13 ? BITS(float, uint32_t, moved | 0x7f800000)
                                       : BITS(float, uint32_t, moved) * 0x1p112f;
    return bits >> 15 ? -size : size;
}
static inline uint16_t to_float16(float x) {
    float size = fminf(fabsf(x), 0x1p16f);
    uint32_t bits = BITS(uint32_t, float, size) - (112u << 23);
    /* Adding 0.5 rounds to a multiple of the least subnormal. */
    uint32_t rounded = size < 0x1p-14f ? BITS(uint32_t, float, size + 0.5f) - (126u << 23)
                                       : (bits + 0xfff + (bits >> 13 & 1)) >> 13;
    return (uint16_t)((x == x ? rounded : 0x7e00) | (signbit(x) ? 0x8000 : 0));
}
#endif

#define from_float16x2(v) EACH(f32x2, from_float16, v)
#define to_float16x2(v) EACH(u16x2, to_float16, v)
#define from_float16x4(v) EACH(f32x4, from_float16, v)
#define to_float16x4(v) EACH(u16x4, to_float16, v)
#ifdef __F16C__
#define from_float16x8(v) ((f32x8)_mm256_cvtph_ps((__m128i)(v)))
#define to_float16x8(v) ((u16x8)_mm256_cvtps_ph((v), 0))
#else
#define from_float16x8(v) EACH(f32x8, from_float16, v)
#define to_float16x8(v) EACH(u16x8, to_float16, v)
#endif
#ifdef __AVX512F__
#define from_float16x16(v) ((f32x16)_mm512_cvtph_ps((__m256i)(v)))
#define to_float16x16(v) ((u16x16)_mm512_cvtps_ph((v), 0))
#else
#define from_float16x16(v) EACH(f32x16, from_float16, v)
#define to_float16x16(v) EACH(u16x16, to_float16, v)
#endif

/* Each int32 of a and b holds two bfloat16. A dot adds each lane's two products to the total. For
 * blocks, a holds two rows and b two columns, and the total their four products, row by row. */
#define PLAIN_DOT(T, total, a, b)                                            \
    ({                                                                       \
        T##_mask left_ = (a), right_ = (b);                                  \
        T high_ = FMA(T, (T)(left_ & -65536), (T)(right_ & -65536), total);  \
        FMA(T, (T)(left_ << 16), (T)(right_ << 16), high_);                  \
    })
#define INSTRUCTION(T, text, kind, total, a, b)                              \
    ({                                                                       \
        T total_ = (total);                                                  \
        __asm__ volatile(text : "+" kind(total_) : kind(a), kind(b));        \
        total_;                                                              \
    })
#define bfloat16_dotx8(...) PLAIN_DOT(f32x8, __VA_ARGS__)
#define bfloat16_roundx8(v) EACH(u16x8, to_bfloat16, v)
#ifdef __AVX512BF16__
#include <immintrin.h>
#define bfloat16_dotx16(...) INSTRUCTION(f32x16, "vdpbf16ps %2, %1, %0", "v", __VA_ARGS__)
#define bfloat16_roundx16(v) ((u16x16)_mm512_cvtneps_pbh(v))
#else
#define bfloat16_dotx16(...) PLAIN_DOT(f32x16, __VA_ARGS__)
#define bfloat16_roundx16(v) EACH(u16x16, to_bfloat16, v)
#endif
#if defined(__aarch64__) && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define bfloat16_dotx4(...) INSTRUCTION(f32x4, "bfdot %0.4s, %1.8h, %2.8h", "w", __VA_ARGS__)
#define bfloat16_blocksx4(...) INSTRUCTION(f32x4, "bfmmla %0.4s, %1.8h, %2.8h", "w", __VA_ARGS__)
#define DOT_BY_LANE(lane, ...) \
    INSTRUCTION(f32x4, "bfdot %0.4s, %1.8h, %2.2h[" #lane "]", "w", __VA_ARGS__)
#define bfloat16_roundx4(v) \
    ({ u16x4 halves_; __asm__("bfcvtn %0.4h, %1.4s" : "=w"(halves_) : "w"(v)); halves_; })
#else
#define bfloat16_dotx4(...) PLAIN_DOT(f32x4, __VA_ARGS__)
#define bfloat16_blocksx4(total, a, b)                                                        \
    ({                                                                                        \
        i32x4 r_ = (a), c_ = (b);                                                             \
        f32x4 first_ = PLAIN_DOT(f32x4, total, ((i32x4){r_[0], r_[0], r_[2], r_[2]}),         \
                                 ((i32x4){c_[0], c_[2], c_[0], c_[2]}));                      \
        PLAIN_DOT(f32x4, first_, ((i32x4){r_[1], r_[1], r_[3], r_[3]}),                       \
                  ((i32x4){c_[1], c_[3], c_[1], c_[3]}));                                     \
    })
#define DOT_BY_LANE(lane, total, a, b) PLAIN_DOT(f32x4, total, a, SPLAT(i32x4, (b)[lane]))
#define bfloat16_roundx4(v) EACH(u16x4, to_bfloat16, v)
#endif
#define bfloat16_dot_lane0x4(...) DOT_BY_LANE(0, __VA_ARGS__)
#define bfloat16_dot_lane1x4(...) DOT_BY_LANE(1, __VA_ARGS__)
#define bfloat16_dot_lane2x4(...) DOT_BY_LANE(2, __VA_ARGS__)
#define bfloat16_dot_lane3x4(...) DOT_BY_LANE(3, __VA_ARGS__)

#endif
