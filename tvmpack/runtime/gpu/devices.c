/* The handles on one device share it. A driver defines `tp_device`, which counts its `users`, and:
 *
 *   tp_find_device(options, &device)  opens the driver, and gives that device, prepared for use
 *   tp_drop_device(device)            undoes that for one that has lost its last user
 */

/* Guards both of those. */
static tp_mutex tp_devices_lock = TP_MUTEX_INIT;

static int tp_retain_device(const tp_options *options, tp_device **device) {
    /* One more than the generation of the process that came first. A thread of that one may have
     * held the lock at the fork. */
    static atomic_uint owner;
    if (owner && owner != tp_generation + 1)
        return tp_forked();
    owner = tp_generation + 1;
    tp_lock(&tp_devices_lock);
    int status = tp_find_device(options, device);
    if (!status)
        (*device)->users++;
    tp_unlock(&tp_devices_lock);
    return status;
}

static void tp_release_device(tp_device *device) {
    if (!device)
        return;
    tp_lock(&tp_devices_lock);
    if (--device->users == 0)
        tp_drop_device(device);
    tp_unlock(&tp_devices_lock);
}
