/* Programs around the cache of ucx_cache.c. The argument picks one. */
#include "ucx_cache.c"
#include <stdio.h>
#include <string.h>

static void count(ucm_event_type_t type, ucm_event_t *event, void *heard) {
    (void)type, (void)event;
    ++*(int *)heard;
}

/* Events that we do not feed to UCX, and for which it needs its own hooks. */
static void ask_for_events(void) {
    static int maps, unmaps;
    ask_ucx(&maps, sizeof maps);
    if (ucm_set_event_handler(UCM_EVENT_VM_MAPPED, 0, count, &maps) != UCS_OK) return;
    if (ucm_set_event_handler(UCM_EVENT_MUNMAP, 0, count, &unmaps) != UCS_OK) return;
    maps = unmaps = 0;
    munmap(mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
    printf("heard: %d %d\n", maps > 0, unmaps > 0);
}

/* Uses each block three times. */
static void free_each_block(void) {
    for (int round = 0; round < 20; round++) {
        char *block = malloc(40 << 20);
        for (int use = 0; use < 3; use++) ask_ucx(block, 1 << 20);
        free(block);
    }
    printf("made: %d\n", made);
}

#ifdef SWITCH
/* An indirect jump leads to the system call, as the table of a `switch` does. */
void discard_in_a_case(void *page);
__asm__(".pushsection .text\n"
        "discard_in_a_case:\n"
        ".cfi_startproc\n"
        "lea 2f(%rip), %rcx\n"
        "movslq (%rcx), %rax\n"
        "add %rcx, %rax\n"
        "jmp *%rax\n"
        "1: mov $28, %eax\n" /* madvise */
        "mov $4096, %esi\n"
        "mov $4, %edx\n" /* MADV_DONTNEED */
        "syscall\n"
        "ret\n"
        ".cfi_endproc\n"
        ".section .rodata\n"
        "2: .long 1b - 2b\n"
        ".popsection");

static void discard_between_requests(void) {
    char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ask_ucx(page, 4096);
    printf("made: %d", ask_ucx(page, 4096));
    discard_in_a_case(page);
    printf(", then %d\n", ask_ucx(page, 4096));
}
#endif

int main(int words, char **word) {
    if (words < 2) printf("fresh: %d\n", is_fresh());
    else if (strcmp(word[1], "listen") == 0) ask_for_events();
#ifdef SWITCH
    else if (strcmp(word[1], "switch") == 0) discard_between_requests();
#endif
    else free_each_block();
    return 0;
}
