/* Given to the compiler with -include, it sends what the code asks of the system to failing.c. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#pragma GCC visibility push(default)
__typeof__(malloc) failing_malloc;
__typeof__(calloc) failing_calloc;
__typeof__(realloc) failing_realloc;
__typeof__(posix_memalign) failing_posix_memalign;
__typeof__(strdup) failing_strdup;
__typeof__(realpath) failing_realpath;
__typeof__(free) failing_free;
__typeof__(mmap) failing_mmap;
__typeof__(munmap) failing_munmap;
__typeof__(open) failing_open;
__typeof__(close) failing_close;
__typeof__(fopen) failing_fopen;
__typeof__(fclose) failing_fclose;
__typeof__(pthread_create) failing_pthread_create;
__typeof__(pthread_join) failing_pthread_join;
__typeof__(pthread_key_create) failing_pthread_key_create;
__typeof__(pthread_key_delete) failing_pthread_key_delete;
__typeof__(pthread_setspecific) failing_pthread_setspecific;
__typeof__(dlsym) failing_dlsym;
int failing_register_atfork(void (*)(void), void (*)(void), void (*)(void), void *);
extern _Atomic int failure_count;
#pragma GCC visibility pop

#ifndef KEEP_SYSTEM
#define malloc failing_malloc
#define calloc failing_calloc
#define realloc failing_realloc
#define posix_memalign failing_posix_memalign
#define strdup failing_strdup
#define realpath failing_realpath
#define free failing_free
#define mmap failing_mmap
#define munmap failing_munmap
#define open failing_open
#define close failing_close
#define fopen failing_fopen
#define fclose failing_fclose
#define pthread_create failing_pthread_create
#define pthread_join failing_pthread_join
#define pthread_key_create failing_pthread_key_create
#define pthread_key_delete failing_pthread_key_delete
#define pthread_setspecific failing_pthread_setspecific
#define dlsym failing_dlsym
#define __register_atfork failing_register_atfork
#endif
