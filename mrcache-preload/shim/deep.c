/* Reaching a peer that is loaded with RTLD_DEEPBIND, as Julia loads every library.
 *
 * Such a library looks among its own dependencies before it looks at a preloaded one, so its calls
 * to a peer would pass the shim by. But the start-up code that compilers add to every library calls
 * `__gmon_start__` if anything defines it, and no dependency does. So the shim hears of each library
 * after its relocation and before its constructors, and there points those few calls at itself. */
#include "shim.h"
#include <sys/mman.h>
#include <unistd.h>

/* Each has only ever had one version, so a reference's version need not be read. */
static const struct symbol REBOUND[] = {
    {"ucm_mmap_init", NULL},
    {"ucm_set_event_handler", NULL},
    {"ucs_rcache_create", NULL},
    {"ucs_rcache_get", NULL},
    {"fi_param_get", "FABRIC_1.0"},
    {"fi_open", "FABRIC_1.5"},
    {"mca_base_framework_open", NULL},
    {"ibv_reg_mr", "IBVERBS_1.1"},
    {"ibv_reg_mr_iova2", "IBVERBS_1.8"},
    {"ibv_reg_dmabuf_mr", "IBVERBS_1.12"},
};

/* Only a library that is a peer, or needs one, is read any further. Wheels add to these names. */
static const char *const PEERS[] = {"libucm", "libucs", "libfabric", "libopen-pal"};

#define FOR_EACH(item, array) for (__typeof__(&*array) item = array; item < array + sizeof array / sizeof *array; item++)

struct object {
    uintptr_t caller;
    struct dl_phdr_info loaded;
};

/* The first segment of that type which holds `address`, or any of that type for an address of 0. */
static const ElfW(Phdr) *segment(const struct dl_phdr_info *object, ElfW(Word) type, uintptr_t address) {
    for (const ElfW(Phdr) *it = object->dlpi_phdr; it < object->dlpi_phdr + object->dlpi_phnum; it++) {
        if (it->p_type == type && (!address || address - object->dlpi_addr - it->p_vaddr < it->p_memsz)) return it;
    }
    return NULL;
}

static int holds_caller(struct dl_phdr_info *loaded, size_t size, void *context) {
    struct object *object = context;
    (void)size;
    object->loaded = *loaded;
    return segment(loaded, PT_LOAD, object->caller) != NULL;
}

static uintptr_t value_of(const ElfW(Dyn) *dynamic, ElfW(Sxword) tag) {
    while (dynamic->d_tag != DT_NULL && dynamic->d_tag != tag) dynamic++;
    return dynamic->d_tag == tag ? dynamic->d_un.d_val : 0;
}

/* The loader turns these offsets into addresses, unless the section is read-only. */
static void *table_of(const struct dl_phdr_info *object, const ElfW(Dyn) *dynamic, ElfW(Sxword) tag) {
    uintptr_t value = value_of(dynamic, tag);
    return (void *)(value < object->dlpi_addr ? object->dlpi_addr + value : value);
}

static int names_a_peer(const ElfW(Dyn) *dynamic, const char *strings) {
    for (; dynamic->d_tag != DT_NULL; dynamic++) {
        if (dynamic->d_tag != DT_NEEDED && dynamic->d_tag != DT_SONAME) continue;
        FOR_EACH(peer, PEERS) {
            if (strncmp(strings + dynamic->d_un.d_val, *peer, strlen(*peer)) == 0) return 1;
        }
    }
    return 0;
}

/* Gives a slot the value that it would have without RTLD_DEEPBIND. */
static void rebind(const struct dl_phdr_info *object, void **slot, struct symbol symbol) {
    const ElfW(Phdr) *data = segment(object, PT_LOAD, (uintptr_t)slot);
    void *global = look_up(RTLD_DEFAULT, symbol);
    if (!global || *slot == global || !data || !(data->p_flags & PF_W)) return;
    /* The shim would pass the call on to another copy of the peer than the library's own. */
    void *next = look_up(RTLD_NEXT, symbol);
    if (next && next != find_from(object->dlpi_name, symbol)) return;

    /* The loader has protected the whole pages of this segment. */
    uintptr_t page_size = getpagesize(), page = (uintptr_t)slot & -page_size;
    int is_protected = segment(object, PT_GNU_RELRO, page + page_size - 1) != NULL;
    if (is_protected && mprotect((void *)page, page_size, PROT_READ | PROT_WRITE) != 0) return;
    *slot = global;
    if (is_protected) mprotect((void *)page, page_size, PROT_READ);
}

/* The libraries that the program starts with are never bound deeply. */
static int has_started;

__attribute__((constructor)) static void start(void) {
    has_started = 1;
}

void __gmon_start__(void) {
    struct object found = {.caller = (uintptr_t)__builtin_return_address(0)};
    const struct dl_phdr_info *object = &found.loaded;
    if (!has_started || !dl_iterate_phdr(holds_caller, &found) || !*object->dlpi_name) return;
    const ElfW(Dyn) *dynamic = (void *)(object->dlpi_addr + segment(object, PT_DYNAMIC, 0)->p_vaddr);
    const char *strings = table_of(object, dynamic, DT_STRTAB);
    if (!names_a_peer(dynamic, strings)) return;

    const ElfW(Sym) *symbols = table_of(object, dynamic, DT_SYMTAB);
    static const ElfW(Sxword) TABLES[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    FOR_EACH(tags, TABLES) {
        const ElfW(Rela) *relocation = table_of(object, dynamic, (*tags)[0]);
        for (size_t left = value_of(dynamic, (*tags)[1]) / sizeof *relocation; left > 0; left--, relocation++) {
            if (ELF64_R_SYM(relocation->r_info) == 0 || relocation->r_addend != 0) continue;
            const char *name = strings + symbols[ELF64_R_SYM(relocation->r_info)].st_name;
            FOR_EACH(symbol, REBOUND) {
                if (strcmp(name, symbol->name) != 0) continue;
                rebind(object, (void **)(object->dlpi_addr + relocation->r_offset), *symbol);
            }
        }
    }
}
