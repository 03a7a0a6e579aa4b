/* Real pins in place of the count, and the loop that takes a new buffer for each transfer. */
#include <stdlib.h>
#include <string.h>

static struct {
    size_t (*pin)(uintptr_t addr, size_t len);
    void (*unpin)(size_t key);
} pins;

/* From now on the registrar calls these. */
void contender_pin_with(size_t (*pin)(uintptr_t, size_t), void (*unpin)(size_t))
{
    pins.pin = pin, pins.unpin = unpin;
}

static inline size_t pin_or_count(uintptr_t addr, size_t len)
{
    return pins.pin ? pins.pin(addr, len) : count_registration(len);
}

static inline void unpin_or_count(size_t key)
{
    (pins.unpin ? pins.unpin : count_deregistration)(key);
}

/* Allocates `len` bytes, writes the first `written`, reads their key and frees them, `count` times.
 * Returns how many had a key. */
size_t contender_new_buffers(size_t count, size_t len, size_t written)
{
    size_t keys = 0;
    while (count--) {
        void *buffer = malloc(len), *handle = NULL;
        if (buffer) handle = acquire((uintptr_t)memset(buffer, 1, written), len, 1);
        if (handle) keys += key_of(handle) != 0, release(handle);
        free(buffer);
    }
    return keys;
}
