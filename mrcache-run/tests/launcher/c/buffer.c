/* A library whose data goes with `dlclose`, and that makes a system call of its own. */
#include <sys/mman.h>
#include <sys/syscall.h>

char buffer[1 << 20];

void discard(void *page) {
    long result = SYS_madvise;
    __asm__ volatile("syscall" : "+a"(result) : "D"(page), "S"(4096L), "d"((long)MADV_DONTNEED) : "rcx", "r11", "memory");
}
