/* A library with PADDING bytes of code that does nothing, and with OWN_CALL also the one of own_call.c. */
#define TEXT(number) #number
#define FILL(size) ".pushsection .text\n.skip " TEXT(size) ", 0x90\n.popsection"
__asm__(FILL(PADDING));

#ifdef OWN_CALL
#include "own_call.c"
#endif
