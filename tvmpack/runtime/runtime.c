/* The parts of the runtime, each after those that it uses. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "error.c"
#include "fork.c"

#include "cpu.c"
#include "params.c"
#include "pool.c"

#include "arguments.c"
#include "model.c"

#include "call.c"

#include "api.c"
#include "loaders.c"
#if TP_FOREIGN
#include "foreign.c"
#endif
