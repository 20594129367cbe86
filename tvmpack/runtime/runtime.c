/* The parts of the runtime, each after those that it uses. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include TP_SYSTEM_SOURCE

#include "error.c"
#include "fork.c"

#include "cpu.c"
#include "params.c"
#include "pool.c"

#include "arguments.c"
#include "model.c"

#include "call.c"

#include "api.c"
#ifndef TP_STATIC
#include "loaders.c"
#endif
#if TP_FOREIGN
#include "foreign.c"
#endif
