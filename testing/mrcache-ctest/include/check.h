/* Assertions for the C tests. Each ends the program with a message when it fails. */
#ifndef CHECK_H
#define CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAIL(...) \
    (fprintf(stderr, "%s:%d: ", __FILE__, __LINE__), fprintf(stderr, __VA_ARGS__), \
     fputc('\n', stderr), _Exit(1))

#define CHECK(condition) ((condition) ? (void)0 : FAIL("not true: %s", #condition))

#define CHECK_EQ(left, right) \
    do { \
        long long left_ = (long long)(left), right_ = (long long)(right); \
        if (left_ != right_) FAIL("%s is %lld, not %lld", #left, left_, right_); \
    } while (0)

#define CHECK_CONTAINS(text, part) \
    (strstr(text, part) ? (void)0 : FAIL("no \"%s\" in \"%s\"", part, text))

/* A call to the library succeeds. */
#define OK(call) \
    do { \
        int code_ = (call); \
        if (code_) FAIL("%s gave %d: %s", #call, code_, mrcache_last_error()); \
    } while (0)

/* A call to the library gives `code`, and an error text with `part` in it. */
#define REFUSED(call, code, part) \
    do { \
        CHECK_EQ(call, code); \
        CHECK_CONTAINS(mrcache_last_error(), part); \
    } while (0)

/* A test program has cases, and its argument names the one to run. */
typedef struct {
    const char *name;
    void (*run)(void);
} case_t;

#define CASE(function) {#function, function}

/* Defines `main` from a list of CASEs. With no argument it prints their names. */
#define CASES(...) \
    int main(int argc, char **argv) { \
        static const case_t cases[] = {__VA_ARGS__}; \
        for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) { \
            if (argc == 1) puts(cases[i].name); \
            else if (!strcmp(argv[1], cases[i].name)) return cases[i].run(), 0; \
        } \
        return argc > 1; \
    }

#endif
