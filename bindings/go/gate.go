package oplogspool

// #include <oplog_spool.h>
import "C"

import "runtime"

// A gate bounds how many goroutines are in C at once. Each one that meets a lock there takes a
// thread, and those that wait at the gate do not.
type gate chan struct{}

func newGate() gate {
	return make(gate, 2*runtime.GOMAXPROCS(0))
}

func (g gate) enter() { g <- struct{}{} }
func (g gate) leave() { <-g }

// call makes a brief call to the library, during which owner's finalizer cannot free its handle.
func (g gate) call(owner any, function func() *C.OplogError) error {
	g.enter()
	defer g.leave()
	defer runtime.KeepAlive(owner)
	return takeError(function())
}
