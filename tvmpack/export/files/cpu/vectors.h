/* What the kernels are written in: GCC's and Clang's vector extensions.
 *
 * A type such as f32x8 is a vector of 8 floats. C's operators work on each of its lanes, and a
 * comparison gives a mask, whose lanes are 0 or -1. The kernels count on two compiler flags:
 * -fwrapv, since a model's integers wrap around, and -ffp-contract=off, so that only FMA fuses. */
#ifndef TP_VECTORS_H
#define TP_VECTORS_H

#include <math.h>
#include <stdlib.h>

#include "support/device.h"

/* All kernels have the same parameters, and a model may well compare a value with itself. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"

#define VECTOR(name, element, mask, lanes)                                                    \
    typedef element name __attribute__((vector_size(sizeof(element) * lanes)));               \
    typedef name name##_in_memory __attribute__((aligned(sizeof(element)), may_alias));       \
    typedef mask name##_mask __attribute__((vector_size(sizeof(element) * lanes)));           \
    typedef element name##_element;
#define VECTORS(name, element, mask)                                      \
    VECTOR(name##x2, element, mask, 2) VECTOR(name##x4, element, mask, 4) \
    VECTOR(name##x8, element, mask, 8) VECTOR(name##x16, element, mask, 16)
VECTORS(f32, float, int32_t)   VECTORS(f64, double, int64_t)
VECTORS(i8, int8_t, int8_t)    VECTORS(u8, uint8_t, int8_t)
VECTORS(i16, int16_t, int16_t) VECTORS(u16, uint16_t, int16_t)
VECTORS(i32, int32_t, int32_t) VECTORS(u32, uint32_t, int32_t)
VECTORS(i64, int64_t, int64_t) VECTORS(u64, uint64_t, int64_t)

/* T is the type of the result. */
#define LOAD(T, address) ((T)*(const T##_in_memory *)(address))
#define STORE(T, address, v) (*(T##_in_memory *)(address) = (v))
#define SPLAT(T, x) ((T##_element)(x) - (T){0})
#define CONVERT(T, v) __builtin_convertvector(v, T)
#define BITS(T, From, x) ((union { From from; T to; }){.from = (x)}.to)
#define SELECT(T, mask, a, b)                                      \
    ({                                                             \
        T##_mask mask_ = CONVERT(T##_mask, mask);                  \
        (T)(((T##_mask)(a) & mask_) | ((T##_mask)(b) & ~mask_));   \
    })
#define EACH(T, function, v)                                       \
    ({                                                             \
        __auto_type from_ = (v);                                   \
        T to_ = {0};                                               \
        for (unsigned i_ = 0; i_ < sizeof to_ / sizeof to_[0]; i_++) \
            to_[i_] = function(from_[i_]);                         \
        to_;                                                       \
    })
#define SIGN_BITS(T) ((T##_mask)(-(T){0}))
#define FABS(T, v) ((T)((T##_mask)(v) & ~SIGN_BITS(T)))
#define COPYSIGN(T, v, sign) ((T)((T##_mask)FABS(T, v) | ((T##_mask)(sign) & SIGN_BITS(T))))

/* a * b + c, in one instruction where the CPU has one. */
#if defined(__clang__)
#define FMA(T, a, b, c)                       \
    ({                                        \
        T a_ = (a), b_ = (b), c_ = (c);       \
        { _Pragma("STDC FP_CONTRACT ON") c_ = a_ * b_ + c_; } \
        c_;                                   \
    })
#else
#define FMA(T, a, b, c) FMA_##T(a, b, c)
#define UNFUSED(a, b, c) ((a) * (b) + (c))
#ifdef __FP_FAST_FMAF
#define FMA_float fmaf
#define FMA_double fma
#else
#define FMA_float UNFUSED
#define FMA_double UNFUSED
#endif
#if defined(__FMA__)
#define FMA_f32x4 __builtin_ia32_vfmaddps
#define FMA_f32x8 __builtin_ia32_vfmaddps256
#define FMA_f64x2 __builtin_ia32_vfmaddpd
#define FMA_f64x4 __builtin_ia32_vfmaddpd256
#elif defined(__aarch64__)
#include <arm_neon.h>
#define FMA_f32x4(a, b, c) ((f32x4)vfmaq_f32(c, a, b))
#define FMA_f64x2(a, b, c) ((f64x2)vfmaq_f64(c, a, b))
#else
#define FMA_f32x4 UNFUSED
#define FMA_f64x2 UNFUSED
#endif
#ifndef __FMA__
#define FMA_f32x8 UNFUSED
#define FMA_f64x4 UNFUSED
#endif
#ifdef __AVX512F__
#define FMA_f32x16(a, b, c) __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4)
#define FMA_f64x8(a, b, c) __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4)
#else
#define FMA_f32x16 UNFUSED
#define FMA_f64x8 UNFUSED
#endif
#define FMA_f32x2 UNFUSED
#define FMA_f64x16 UNFUSED
#endif

/* Arm: total + v * factors[lane], and an estimate of 1 / v with the step that refines it. */
#if defined(__aarch64__)
#define FMA_LANE(total, v, factors, lane)                     \
    ({                                                        \
        f32x4 total_ = (total);                               \
        __asm__ volatile("fmla %0.4s, %1.4s, %2.s[" #lane "]" \
                         : "+w"(total_)                       \
                         : "w"(v), "w"(factors));             \
        total_;                                               \
    })
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#define HALF_OF(v, lane) \
    (lane < 2 ? vget_low_f32((float32x4_t)(v)) : vget_high_f32((float32x4_t)(v)))
#define FMA_LANE(total, v, factors, lane)                                                  \
    ((f32x4)vmlaq_lane_f32((float32x4_t)(total), (float32x4_t)(v), HALF_OF(factors, lane), \
                           lane % 2))
#define VRECPE(v) ((f32x4)vrecpeq_f32((float32x4_t)(v)))
#define VRECPS(v, estimate) ((f32x4)vrecpsq_f32((float32x4_t)(v), (float32x4_t)(estimate)))
#else
#define FMA_LANE(total, v, factors, lane) FMA(f32x4, v, SPLAT(f32x4, (factors)[lane]), total)
#define VRECPE(v) (1.0f / (v))
#define VRECPS(v, estimate) (2.0f - (v) * (estimate))
#endif

/* C leaves a conversion undefined where the integer cannot hold the number. */
static inline int32_t saturate_int32(double x) {
    return x >= 0x1p31 ? INT32_MAX : x > -0x1p31 ? (int32_t)x : x == x ? INT32_MIN : 0;
}
static inline int64_t saturate_int64(double x) {
    return x >= 0x1p63 ? INT64_MAX : x > -0x1p63 ? (int64_t)x : x == x ? INT64_MIN : 0;
}
static inline uint64_t saturate_uint64(double x) {
    return x >= 0x1p64 ? UINT64_MAX : x > 0 ? (uint64_t)x : 0;
}

/* For numbers that are not negative, which spares the correction of the others. */
static inline int64_t divide(int64_t a, int64_t b) { return (int64_t)((uint64_t)a / (uint64_t)b); }
/* a / b, rounded down, for a positive b. */
static inline int64_t round_down(int64_t a, int64_t b) { return a / b - (a % b < 0); }
static inline int64_t floor_remainder(int64_t a, int64_t b) {
    return a % b && (a % b < 0) != (b < 0) ? a % b + b : a % b;
}
static inline int64_t floor_divide(int64_t a, int64_t b) {
    return a / b - (a % b && (a % b < 0) != (b < 0));
}

/* An OWNED pointer is freed at the end of its block. */
static inline void free_owned(void *pointer) {
    void *memory;
    __builtin_memcpy(&memory, pointer, sizeof memory);
    free(memory);
}
#define OWNED __attribute__((cleanup(free_owned)))
#define UNUSED __attribute__((unused))

#endif
