/* The examples' registrar with real pins, for ctypes. */
#define PINS_API
#include "pins.h"

int pins_register(pins_t *pins, void *addr, size_t len, void **key) {
    mrcache_request_t request = {.addr = addr, .len = len};
    return pins_reg(pins, &request, key);
}

int pins_deregister(pins_t *pins, void *key) { return pins_dereg(pins, key); }
