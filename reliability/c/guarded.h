/* Given to the compiler with -include. guard_pages.py has each call of a kernel go through this. */
struct tp_run;
typedef __INT64_TYPE__ guarded_size;
/* After the arguments of tp_launch: how many tensors there are, how many of them are outputs, and
 * the bytes of each and then of the scratch memory. */
__attribute__((unused)) static int guarded_launch(
    struct tp_run *run, const char *node,
    void (*kernel)(void *const *, const guarded_size *, void *, int *, guarded_size, guarded_size),
    void *const *tensors, const guarded_size *sizes, guarded_size work, int count, int outputs,
    const guarded_size *bytes);
