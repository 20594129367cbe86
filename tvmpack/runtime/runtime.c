/* The parts of the runtime, each after those that it uses. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include TP_SYSTEM_SOURCE

#include "locals.c"

#include "error.c"
#include "fork.c"

#include "checksum.c"
#include "params.c"

#include "arguments.c"
#include "tensors.c"
#if TP_OFFLOADS
#include "offload.c"
#endif

#if TP_GPU
#include "gpu/model.c"

#include "flow.c"

#include "gpu/call.c"

#if TP_OFFLOADS
#include "gpu/offload.c"
#endif

#if TP_OPENCL
#include "opencl/opencl.c"
#else
#include "cuda/cuda.c"
#endif
#else
#include "cpu.c"
#include "float_mode.c"
#include "pool.c"

#include "model.c"

#include "flow.c"

#include "call.c"
#endif

#include "watch.c"

#include "api.c"
#ifndef TP_STATIC
#include "loaders.c"
#if !TP_GPU
#include "classic.c"
#elif !TP_OPENCL
#include "gpu/python.c"
#endif
#endif
#if TP_ROUTINES
#include "routines/sort.c"
#include "routines/suppress.c"
#include "routines/sweeps.c"
#endif
#if TP_FOREIGN
#include "foreign.c"
#endif
