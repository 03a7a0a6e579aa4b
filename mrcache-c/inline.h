/*
 * With GCC or Clang, mrcache_key and mrcache_release are also macros that do the usual case in
 * place. Define MRCACHE_NO_INLINE to call the library always. A build with ThreadSanitizer does so
 * too, because the library tells the sanitizer about these calls.
 *
 * The rest is not for use. A handle with its two low bits clear points to the address of two
 * words: a state, and the key. One whose low bits are 01 is that address plus one. A library with
 * another layout would set both bits in every handle, so these functions would work with it too.
 */
#if defined(__SANITIZE_THREAD__)
#define MRCACHE_SANITIZED_
#elif defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define MRCACHE_SANITIZED_
#endif
#endif

#if defined(__GNUC__) && !defined(MRCACHE_NO_INLINE) && !defined(MRCACHE_SANITIZED_)

#ifdef __cplusplus
#define MRCACHE_CAST_(type, value) reinterpret_cast<type>(value)
#else
#define MRCACHE_CAST_(type, value) ((type)(value))
#endif

static __inline__ void *mrcache_key_(const mrcache_handle_t *handle)
{
    uintptr_t slot = MRCACHE_CAST_(uintptr_t, handle), entry;
    if (__builtin_expect(slot == 0 || (slot & 3) != 0, 0))
        return (slot & 3) == 1 ? *MRCACHE_CAST_(void **, slot + 7) : mrcache_key(handle);
    entry = __atomic_load_n(MRCACHE_CAST_(uintptr_t *, slot), __ATOMIC_RELAXED);
    return *MRCACHE_CAST_(void **, entry + 8);
}

static __inline__ void mrcache_release_(mrcache_handle_t *handle)
{
    uintptr_t slot = MRCACHE_CAST_(uintptr_t, handle), entry;
    if (__builtin_expect(slot != 0 && (slot & 3) == 0, 1)) {
        uint64_t state;
        entry = __atomic_load_n(MRCACHE_CAST_(uintptr_t *, slot), __ATOMIC_RELAXED);
        __atomic_store_n(MRCACHE_CAST_(uintptr_t *, slot), 0, __ATOMIC_RELEASE);
        __atomic_signal_fence(__ATOMIC_SEQ_CST);
        state = __atomic_load_n(MRCACHE_CAST_(uint64_t *, entry), __ATOMIC_ACQUIRE);
        if (__builtin_expect((state & 0xf0) == 0, 1))
            return;
        handle = MRCACHE_CAST_(mrcache_handle_t *, entry | 2);
    }
    mrcache_release(handle);
}

#define mrcache_key(handle) mrcache_key_(handle)
#define mrcache_release(handle) mrcache_release_(handle)

#endif
