/* See probe.c. Each buffer has at least PROBE_LEN bytes. */
#define PROBE_LEN 8192

#ifdef __cplusplus
extern "C" {
#endif
int probe_is_fresh(char *buffer);
int probe_hits(char *buffer);
int probe_is_cached(char *buffer);
int probe_was_uncached(void);
const char *probe_reason(void);
const char *probe_monitors(void);
void probe_report(void);
void probe_end_with_hits(char *buffer);
#ifdef __cplusplus
}
#endif
