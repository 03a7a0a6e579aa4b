/* What the shim's files share. None of it is exported. */
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(hidden)

/* Arguments and results are passed on unread, and each of them fits a register. */
typedef intptr_t word;

struct symbol {
    const char *name, *version;
};

/* Looks in a scope of `dlsym`. No error is left behind for the program's `dlerror`. */
void *look_up(void *scope, struct symbol wanted);

/* Looks in a library that is loaded, and in those that it depends on. */
void *find_from(const char *path, struct symbol wanted);

/* The definition that `caller` would have reached without the shim, or null. */
void *find(struct symbol wanted, void *caller);

/* A function of the library beside the shim. If that cannot be loaded, it is one that returns null. */
typedef void *entry_point(const void *, const void *, const void *);
entry_point *entry(const char *name);

/* Whether `entry` has loaded that library. */
int is_library_loaded(void);

#pragma GCC visibility pop
