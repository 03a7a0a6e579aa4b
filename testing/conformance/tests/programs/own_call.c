/* Discards pages with an instruction of its own. */
#include <stddef.h>
#include <sys/mman.h>
#include <sys/syscall.h>

long discard(char *buffer, size_t len) {
    long result = SYS_madvise;
    __asm__ volatile("syscall" : "+a"(result) : "D"(buffer), "S"(len), "d"((long)MADV_DONTNEED) : "rcx", "r11", "memory");
    return result;
}
