/* A table leads to two places before one system call. The second way skips the load of a harmless number. */
#include <stddef.h>

long discard(char *buffer, size_t len);

__asm__(".pushsection .text\n"
        ".globl discard\n"
        "discard:\n"
        ".cfi_startproc\n"
        "mov $28, %r8d\n" /* madvise */
        "mov $4, %edx\n"  /* MADV_DONTNEED */
        "lea 3f(%rip), %rcx\n"
        "movslq 4(%rcx), %rax\n"
        "add %rcx, %rax\n"
        "jmp *%rax\n"
        "1: mov $39, %r8d\n" /* getpid */
        "2: mov %r8d, %eax\n"
        "syscall\n"
        "ret\n"
        ".cfi_endproc\n"
        ".section .rodata\n"
        "3: .long 1b - 3b, 2b - 3b\n"
        ".popsection");
