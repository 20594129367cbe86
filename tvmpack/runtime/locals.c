/* A pointer for each thread. A key, because `_Thread_local` would make the library depend on the
 * dynamic loader's own file. A process has few keys, so each is made when it is first needed. */

/* One more than the key, or 0. No atomic in the runtime is other than a word: some compilers would
 * need libatomic for it. */
typedef atomic_uintptr_t tp_local;

static void *tp_get_local(tp_local *local) {
    uintptr_t made = *local;
    return made ? tp_key_get((tp_key)(made - 1)) : NULL;
}

/* `owns` is as for `tp_key_make`, and the same at each call. */
static bool tp_set_local(tp_local *local, bool owns, void *value) {
    uintptr_t made = *local;
    tp_key key;
    if (!made) {
        if (!tp_key_make(&key, owns))
            return false;
        if (atomic_compare_exchange_strong(local, &made, (uintptr_t)key + 1))
            return tp_key_set(key, value);
        tp_key_drop(key);
    }
    return tp_key_set((tp_key)(made - 1), value);
}

static void tp_drop_local(tp_local *local, bool owns) {
    uintptr_t made = atomic_exchange(local, 0);
    if (!made)
        return;
    tp_key key = (tp_key)(made - 1);
    if (owns)
        free(tp_key_get(key));
    tp_key_set(key, NULL);
    tp_key_drop(key);
}
