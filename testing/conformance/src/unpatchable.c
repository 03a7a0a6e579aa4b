/* A system call in code that has no unwind tables. The hooks never patch such code. */
#include <errno.h>

long make_call(long number, const long *args) {
#ifdef __x86_64__
    register long d __asm__("r10") = args[3], e __asm__("r8") = args[4], f __asm__("r9") = args[5];
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(args[0]), "S"(args[1]), "d"(args[2]), "r"(d), "r"(e), "r"(f)
                     : "rcx", "r11", "memory");
    return number;
#else
    return (void)number, (void)args, -ENOSYS;
#endif
}
