// Sends from Go's own heap, whose runtime gives pages back with system calls of its own.
package main

// #include "probe.h"
import "C"

import (
	"log"
	"runtime/debug"
	"unsafe"
)

func main() {
	seen, reused := map[uintptr]bool{}, 0
	for round := 0; round < 50; round++ {
		buffer := (*C.char)(unsafe.Pointer(&make([]byte, 8<<20)[4<<20]))
		if seen[uintptr(unsafe.Pointer(buffer))] {
			reused++
		}
		seen[uintptr(unsafe.Pointer(buffer))] = true
		C.probe_is_cached(buffer)
		debug.FreeOSMemory()
	}
	if reused == 0 {
		log.Fatal("no address came back, so nothing was tried")
	}
	C.probe_report()
}
