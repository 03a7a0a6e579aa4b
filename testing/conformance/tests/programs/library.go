// A library in Go, whose runtime is busy with system calls, signals and collections from the start.
package main

// #include "probe.h"
import "C"

import (
	"io"
	"log"
	"os/exec"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"syscall"
	"unsafe"
)

// Makes calls with ever less of the goroutine's stack left.
func descend(depth int, page []byte) {
	page[0] = 1
	if syscall.Madvise(page, syscall.MADV_DONTNEED) != nil || page[0] != 0 || syscall.Close(-1) != syscall.EBADF {
		log.Fatal("a call has gone wrong")
	}
	if depth > 0 {
		descend(depth-1, page)
	}
}

//export get_busy
func get_busy() {
	_ = pprof.StartCPUProfile(io.Discard)
	for i := 0; i < 2; i++ {
		go func() {
			page, _ := syscall.Mmap(-1, 0, 4096, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
			for done := make(chan bool); ; <-done {
				go func() { descend(100, page); runtime.GC(); done <- true }()
			}
		}()
	}
}

//export discard
func discard(buffer *C.char, length C.size_t) C.long {
	if syscall.Madvise(unsafe.Slice((*byte)(unsafe.Pointer(buffer)), length), syscall.MADV_DONTNEED) != nil {
		return -1
	}
	return 0
}

// Sends from Go's own heap, and returns how many addresses came back after their pages had gone.
//
//export use_heap
func use_heap() (reused C.int) {
	seen := map[uintptr]bool{}
	for round := 0; round < 30; round++ {
		buffer := (*C.char)(unsafe.Pointer(&make([]byte, 8<<20)[4<<20]))
		if seen[uintptr(unsafe.Pointer(buffer))] {
			reused++
		}
		seen[uintptr(unsafe.Pointer(buffer))] = true
		C.probe_is_cached(buffer)
		debug.FreeOSMemory()
	}
	if exec.Command("true").Run() != nil {
		log.Fatal("a child cannot be started")
	}
	return
}

func main() {}
