/* An inlined system call in a function that also has a `switch` and a call through a pointer at its end. */
#include <stddef.h>
#include <sys/mman.h>
#include <sys/syscall.h>

static volatile long counts[8];
static volatile unsigned first_step = 3;

static long finish(long result) { return result; }
static long (*volatile last_step)(long) = finish;

long discard(char *buffer, size_t len) {
    long result = -1;
    for (unsigned step = first_step; step < 7; step++) {
        switch (step) {
        case 0: counts[0]++; break;
        case 1: counts[1] *= 3; break;
        case 2: counts[2] -= counts[3]; break;
        case 3: counts[4] ^= last_step(len); break;
        case 4:
            result = SYS_madvise;
            __asm__ volatile("syscall" : "+a"(result) : "D"(buffer), "S"(len), "d"((long)MADV_DONTNEED) : "rcx", "r11", "memory");
            break;
        case 5: counts[5] += result; break;
        case 6: counts[6] |= 2; break;
        }
    }
    return last_step(result);
}
