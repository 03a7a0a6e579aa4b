/* Only a table leads to a part that is set aside. It loads another number, and jumps back to the system call. */
#include <stddef.h>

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
        "2: mov $4, %edx\n"  /* MADV_DONTNEED */
        "syscall\n"
        "ret\n"
        ".cfi_endproc\n"
        ".cfi_startproc\n"
        "3: mov $28, %eax\n" /* madvise */
        "jmp 2b\n"
        ".cfi_endproc\n"
        ".section .rodata\n"
        "4: .long 1b - 4b, 3b - 4b\n"
        ".popsection");
