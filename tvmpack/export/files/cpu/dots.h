/* Dot products of small integers, which are packed into the lanes of vectors of int32.
 *
 * T is the type of all operands and of the result. Each has a plain form for any other CPU. */
#ifndef TP_DOTS_H
#define TP_DOTS_H

#include "vectors.h"

/* A lane's halves and bytes, with their signs or without. */
#define LOW_HALF(v) ((v) << 16 >> 16)
#define HIGH_HALF(v) ((v) >> 16)
#define SIGNED_BYTE(v, i) ((v) << (24 - 8 * (i)) >> 24)
#define UNSIGNED_BYTE(v, i) ((v) >> 8 * (i) & 255)
#define FROM_HALVES(low, high) (((low) & 0xffff) | (high) << 16)
#define TWO_PRODUCTS(BYTE, a, b, i) \
    (BYTE(a, i) * SIGNED_BYTE(b, i) + BYTE(a, i + 1) * SIGNED_BYTE(b, i + 1))
#define FOUR_PRODUCTS(BYTE, a, b) (TWO_PRODUCTS(BYTE, a, b, 0) + TWO_PRODUCTS(BYTE, a, b, 2))

#define DOT_ADD_HALVES(T, a, b)                                          \
    ({                                                                   \
        typedef int16_t halves_ __attribute__((vector_size(sizeof(T)))); \
        (T)((halves_)(a) + (halves_)(b));                                \
    })

/* x86. PAIRS adds the products of the halves. The others multiply a's unsigned bytes by b's signed
 * ones: HALVES adds two in each half, which the weights never overflow, and QUADS all four. */
#define DOT_PAIRS(T, a, b) ({ T pa_ = (a), pb_ = (b); PAIRS_##T(pa_, pb_); })
#define DOT_HALVES(T, a, b) ({ T ha_ = (a), hb_ = (b); HALVES_##T(ha_, hb_); })
#define DOT_QUADS(T, total, a, b) ({ T qt_ = (total), qa_ = (a), qb_ = (b); QUADS_##T(qt_, qa_, qb_); })

#define PLAIN_PAIRS(a, b) (LOW_HALF(a) * LOW_HALF(b) + HIGH_HALF(a) * HIGH_HALF(b))
#define PLAIN_HALVES(a, b) \
    FROM_HALVES(TWO_PRODUCTS(UNSIGNED_BYTE, a, b, 0), TWO_PRODUCTS(UNSIGNED_BYTE, a, b, 2))
#define PLAIN_QUADS(total, a, b) (total + FOUR_PRODUCTS(UNSIGNED_BYTE, a, b))
/* The builtins' names and types differ between compilers and their versions. */
#define X86(instruction, a, b) \
    ({ __auto_type to_ = a; __asm__(instruction " %2, %1, %0" : "=v"(to_) : "v"(a), "v"(b)); to_; })
#define X86_ADDING(instruction, kind, total, a, b) \
    ({ __asm__(instruction " %2, %1, %0" : "+" kind(total) : kind(a), kind(b)); total; })

#define PAIRS_i32x2 PLAIN_PAIRS
#define HALVES_i32x2 PLAIN_HALVES
#define QUADS_i32x2 PLAIN_QUADS
#define QUADS_i32x4 PLAIN_QUADS
#ifdef __SSE2__
#define PAIRS_i32x4(a, b) ((i32x4)__builtin_ia32_pmaddwd128((i16x8)(a), (i16x8)(b)))
#else
#define PAIRS_i32x4 PLAIN_PAIRS
#endif
#ifdef __SSSE3__
typedef char chars16 __attribute__((vector_size(16)));
#define HALVES_i32x4(a, b) ((i32x4)__builtin_ia32_pmaddubsw128((chars16)(a), (chars16)(b)))
#else
#define HALVES_i32x4 PLAIN_HALVES
#endif
#ifdef __AVX2__
typedef char chars32 __attribute__((vector_size(32)));
#define PAIRS_i32x8(a, b) ((i32x8)__builtin_ia32_pmaddwd256((i16x16)(a), (i16x16)(b)))
#define HALVES_i32x8(a, b) ((i32x8)__builtin_ia32_pmaddubsw256((chars32)(a), (chars32)(b)))
#else
#define PAIRS_i32x8 PLAIN_PAIRS
#define HALVES_i32x8 PLAIN_HALVES
#endif
#ifdef __AVX512BW__
#define PAIRS_i32x16(a, b) X86("vpmaddwd", a, b)
#define HALVES_i32x16(a, b) X86("vpmaddubsw", a, b)
#else
#define PAIRS_i32x16 PLAIN_PAIRS
#define HALVES_i32x16 PLAIN_HALVES
#endif
#ifdef __AVXVNNI__
#define QUADS_i32x8(total, a, b) X86_ADDING("%{vex%} vpdpbusd", "x", total, a, b)
#else
#define QUADS_i32x8 PLAIN_QUADS
#endif
#ifdef __AVX512VNNI__
#define QUADS_i32x16(total, a, b) X86_ADDING("vpdpbusd", "v", total, a, b)
#else
#define QUADS_i32x16 PLAIN_QUADS
#endif

/* Arm, on signed bytes. MULTIPLY gives eight int16 from the low or the high eight bytes. ADD_LONG
 * adds both halves of each lane to a total, and ADD_NEIGHBOURS the pairs of lanes of a and then b.
 * LANE adds to each lane the four products of a's bytes there and those in one lane of b. */
#define DOT_MULTIPLY_LOW(T, a, b) multiply_long(a, b, 0)
#define DOT_MULTIPLY_HIGH(T, a, b) multiply_long(a, b, 1)
#define DOT_MULTIPLY_ADD_LOW(T, sum, a, b) DOT_ADD_HALVES(T, sum, multiply_long(a, b, 0))
#define DOT_MULTIPLY_ADD_HIGH(T, sum, a, b) DOT_ADD_HALVES(T, sum, multiply_long(a, b, 1))
#define DOT_ADD_LONG(T, total, v) add_long(total, v)
#define DOT_ADD_NEIGHBOURS(T, a, b) add_neighbours(a, b)
#define DOT_LANE0(T, total, a, b) SIGNED_QUADS(total, a, b, 0)
#define DOT_LANE1(T, total, a, b) SIGNED_QUADS(total, a, b, 1)
#define DOT_LANE2(T, total, a, b) SIGNED_QUADS(total, a, b, 2)
#define DOT_LANE3(T, total, a, b) SIGNED_QUADS(total, a, b, 3)

#ifdef __ARM_NEON
#include <arm_neon.h>
static inline i32x4 multiply_long(i32x4 a, i32x4 b, int high) {
    int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
    return (i32x4)(high ? vmull_s8(vget_high_s8(x), vget_high_s8(y))
                        : vmull_s8(vget_low_s8(x), vget_low_s8(y)));
}
static inline i32x4 add_long(i32x4 total, i32x4 v) {
    return (i32x4)vpadalq_s16((int32x4_t)total, (int16x8_t)v);
}
#else
static inline i32x4 multiply_long(i32x4 a, i32x4 b, int high) {
    i16x8 products = {0};
    for (int i = 0; i < 8; i++)
        products[i] = (int16_t)(((i8x16)a)[8 * high + i] * ((i8x16)b)[8 * high + i]);
    return (i32x4)products;
}
static inline i32x4 add_long(i32x4 total, i32x4 v) { return total + LOW_HALF(v) + HIGH_HALF(v); }
#endif
static inline i32x4 add_neighbours(i32x4 a, i32x4 b) {
    return (i32x4){a[0], a[2], b[0], b[2]} + (i32x4){a[1], a[3], b[1], b[3]};
}

#if defined(__ARM_FEATURE_DOTPROD) && defined(__aarch64__)
#define SIGNED_QUADS(total, a, b, lane) \
    ((i32x4)vdotq_laneq_s32((int32x4_t)(total), (int8x16_t)(a), (int8x16_t)(b), lane))
#else
#define SIGNED_QUADS(total, a, b, lane) signed_quads(total, a, SPLAT(i32x4, (b)[lane]))
static inline i32x4 signed_quads(i32x4 total, i32x4 a, i32x4 b) {
    i32x4 zero = {0};
    return total + add_neighbours(add_long(zero, multiply_long(a, b, 0)),
                                  add_long(zero, multiply_long(a, b, 1)));
}
#endif

#endif
