/* Kernels that write where their data says, which no expression for one element can. Each is a
 * `tp_kernel`. tvmpack's algorithms.py says what they compute, and gives their sizes. */

/* The types that they compute with. */
enum { TP_FLOAT32, TP_FLOAT64, TP_INT64 };
enum { TP_ADD, TP_MUL, TP_MIN, TP_MAX, TP_REPLACE };

#ifndef TP_SHARED /* in an exported tree */
#define TP_SHARED TP_OPTIONAL static
#endif
#define TP_ROUTINE(name)                                                                       \
    TP_SHARED void name(void *const *tensors, const int64_t *sizes, TP_OPTIONAL void *scratch, \
                        TP_OPTIONAL int32_t *status, int64_t part, int64_t parts)
/* Loops over this part's share of `count` units. */
#define TP_SHARE(unit, count) \
    for (int64_t unit = (count) * part / parts; unit < (count) * (part + 1) / parts; unit++)
/* For a function whose callers give it a constant type. */
#define TP_SPECIALISED __attribute__((always_inline)) static inline

TP_ROUTINE(tp_sort);
TP_ROUTINE(tp_select);
TP_ROUTINE(tp_accumulate);
TP_ROUTINE(tp_scatter);
TP_ROUTINE(tp_suppress);
