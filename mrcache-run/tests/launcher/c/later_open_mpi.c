/* With LIBRARY, the little of an Open MPI 6.0 that the plug-in may look at. Without, a program that
 * opens its caches and succeeds if the component is as it was. */
#include <string.h>

struct component {
    int mca_version[3];
    char project_name[16];
    int project_version[3];
    char rest[1000];
};

#ifdef LIBRARY
struct component mca_rcache_grdma_component = {{2, 1, 0}, "opal", {6, 0, 1}, ""};
char opal_rcache_base_framework[200];

int mca_base_framework_open(void *framework, int flags) {
    return framework == opal_rcache_base_framework ? flags : -1;
}

int is_untouched(void) {
    return memcmp(mca_rcache_grdma_component.rest, (char[1000]){0}, 1000) == 0;
}

int open_caches(void) {
    return mca_base_framework_open(opal_rcache_base_framework, 0);
}
#else
int open_caches(void), is_untouched(void);

int main(void) {
    return open_caches() != 0 || !is_untouched();
}
#endif
