/* A table leads to two places before one system call. The second way skips the load of a harmless number. */
#include <stddef.h>

/* The instruction that may give way to a patch on the way from `2` to the call. */
#ifdef HAS_ROOM
#define ROOM "mov $4, %edx\n"
#else
#define ROOM ""
#endif

long discard(char *buffer, size_t len);

__asm__(".pushsection .text\n"
        ".globl discard\n"
        "discard:\n"
        ".cfi_startproc\n"
        "mov $28, %eax\n" /* madvise */
        "mov $4, %edx\n"  /* MADV_DONTNEED */
        "lea 3f(%rip), %rcx\n"
        "movslq 4(%rcx), %r8\n"
        "add %rcx, %r8\n"
        "jmp *%r8\n"
        "1: mov $39, %eax\n" /* getpid */
        "2:" ROOM
        "syscall\n"
        "ret\n"
        ".cfi_endproc\n"
        ".section .rodata\n"
        "3: .long 1b - 3b, 2b - 3b\n"
        ".popsection");
