/* The driver for OpenCL: gpu/gpu.h's interface. Each part comes after those that it uses. */
#include "driver.c"

#include "choice.c"

#include "device.c"

#include "../gpu/devices.c"

#include "cache.c"

#include "programs.c"

#include "queue.h"

#include "addresses.c"

#include "launch.c"

#include "queue.c"
