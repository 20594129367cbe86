/* How far one dense tensor is from another. */
#include <math.h>

/* Models mask scores with the lowest float, beside which no fault would show. */
#define AS_GOOD_AS_INFINITE 1e30

static double half_value(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                 : ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
}

static double element(const DLTensor *tensor, size_t at) {
    const void *data = tensor->data;
    int bits = tensor->dtype.bits;
    switch (tensor->dtype.code) {
    case kDLFloat:
        return bits == 32   ? ((const float *)data)[at]
               : bits == 64 ? ((const double *)data)[at]
                            : half_value(((const uint16_t *)data)[at]);
    case kDLBfloat: {
        uint32_t wide = (uint32_t)((const uint16_t *)data)[at] << 16;
        float value;
        memcpy(&value, &wide, sizeof value);
        return value;
    }
    default: {
        uint64_t value = 0;
        memcpy(&value, (const char *)data + at * (size_t)(bits / 8), (size_t)(bits / 8));
        bool negative = tensor->dtype.code == kDLInt && value >> (bits - 1);
        return negative ? -(double)((~value << (64 - bits) >> (64 - bits)) + 1) : (double)value;
    }
    }
}

/* The largest difference: for floats over the largest magnitude, and for integers as it is. */
static double difference(const DLTensor *actual, const DLTensor *wanted) {
    size_t bytes = (size_t)bytes_of(wanted);
    if (bytes_of(actual) != bytes)
        return INFINITY;
    if (!bytes || !memcmp(actual->data, wanted->data, bytes))
        return 0;
    bool is_float = wanted->dtype.code == kDLFloat || wanted->dtype.code == kDLBfloat;
    double largest = 0, magnitude = 0;
    for (size_t at = 0; at < bytes / (wanted->dtype.bits / 8); at++) {
        double ours = element(actual, at), theirs = element(wanted, at);
        if (!(fabs(ours) < AS_GOOD_AS_INFINITE && fabs(theirs) < AS_GOOD_AS_INFINITE)) {
            bool alike = ours == theirs || fabs(ours / theirs - 1) < 1e-2;
            if (!alike && !(isnan(ours) && isnan(theirs)))
                return INFINITY;
            continue;
        }
        largest = fabs(ours - theirs) > largest ? fabs(ours - theirs) : largest;
        magnitude = fabs(theirs) > magnitude ? fabs(theirs) : magnitude;
    }
    /* The bytes differ, so integers do, even those that no double tells apart. */
    return !is_float ? (largest > 1 ? largest : 1) : largest ? largest / magnitude : 0;
}
