/* Only a table leads to a part that is set aside. It loads another number, and jumps back to the system call. */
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
        "lea 4f(%rip), %rcx\n"
        "movslq 4(%rcx), %rax\n"
        "add %rcx, %rax\n"
        "jmp *%rax\n"
        "1: mov $39, %eax\n" /* getpid */
        "2:" ROOM
        "syscall\n"
        "ret\n"
        ".cfi_endproc\n"
        ".cfi_startproc\n"
        "3: mov $28, %eax\n" /* madvise */
        "mov $4, %edx\n"     /* MADV_DONTNEED */
        "jmp 2b\n"
        ".cfi_endproc\n"
        ".section .rodata\n"
        "4: .long 1b - 4b, 3b - 4b\n"
        ".popsection");
