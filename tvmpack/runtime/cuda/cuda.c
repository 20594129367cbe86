/* The driver for CUDA: gpu/gpu.h's interface. Each part comes after those that it uses. */
#include "driver.c"

#include "device.c"

#include "../gpu/devices.c"

#include "queue.h"
#if TP_CUBLAS || TP_CUDNN
#include "vendor.c"
#endif
#if TP_CUBLAS
#include "cublas.c"
#endif
#if TP_CUDNN
#include "cudnn.c"
#endif

#include "queue.c"

#include "launch.c"

#include "graphs.c"
#if TP_OFFLOADS
#include "offload.c"
#endif
