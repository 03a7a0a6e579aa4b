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

int main(int words, char **word) {
    if (words < 2) printf("fresh: %d\n", is_fresh());
    else if (strcmp(word[1], "listen") == 0) ask_for_events();
    else free_each_block();
    return 0;
}
