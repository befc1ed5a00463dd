package oplogspool

// #include <oplog_spool.h>
import "C"

import (
	"runtime"
	"sync"
)

// Spool is a queue of records in a directory. Records are numbered from 1.
type Spool struct {
	// Only the finalizer frees it, so that no call can race with that. Each use keeps the Spool alive.
	handle      *C.OplogSpool
	path        string
	syncEachPut bool

	// The library has locks of its own. These keep goroutines from waiting for them on threads.
	putting sync.Mutex
	reading sync.Mutex
	closing sync.Mutex
	gate    gate
	syncs   syncRounds

	// Where a put gets its number, under putting. A local variable would be allocated each time.
	putSeq *C.uint64_t
	// workers has the newest *Worker of each name, for its figures.
	workers sync.Map
}

// Open opens the spool in dir with the default options. It creates one that is absent, and recovers
// one that was not closed.
func Open(dir string) (*Spool, error) {
	return OpenWithOptions(dir, Options{})
}

// OpenWithOptions is like [Open], with other options.
func OpenWithOptions(dir string, options Options) (*Spool, error) {
	defer flushLog()
	path, err := cString(dir)
	if err != nil {
		return nil, err
	}
	translated, err := options.translate()
	if err != nil {
		return nil, err
	}
	var handle *C.OplogSpool
	if err := takeError(C.oplog_spool_open(path, &translated, &handle)); err != nil {
		return nil, err
	}
	s := &Spool{handle: handle, path: dir, syncEachPut: options.SyncEachPut, gate: newGate(), putSeq: new(C.uint64_t)}
	runtime.SetFinalizer(s, func(s *Spool) { C.oplog_spool_free(s.handle) })
	return s, nil
}

func (s *Spool) call(function func() *C.OplogError) error {
	return s.gate.call(s, function)
}

// callLocked makes a call that waits for others of its kind.
func (s *Spool) callLocked(mutex *sync.Mutex, function func() *C.OplogError) error {
	mutex.Lock()
	defer mutex.Unlock()
	defer runtime.KeepAlive(s)
	return takeError(function())
}

// Depth returns the number of unread records.
func (s *Spool) Depth() (uint64, error) {
	var depth C.uint64_t
	err := s.call(func() *C.OplogError { return C.oplog_spool_depth(s.handle, &depth) })
	return uint64(depth), err
}

// Close syncs and closes the spool. Calls that are waiting, and later ones, fail with [ErrClosed].
func (s *Spool) Close() error {
	defer flushLog()
	return s.callLocked(&s.closing, func() *C.OplogError { return C.oplog_spool_close(s.handle) })
}

// Delete closes the spool, and deletes it with any unread records.
func (s *Spool) Delete() error {
	defer flushLog()
	return s.callLocked(&s.closing, func() *C.OplogError { return C.oplog_spool_delete(s.handle) })
}
