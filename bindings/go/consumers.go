package oplogspool

// #include <oplog_spool.h>
//
// extern void oplogGoVisitConsumer(void *context, OplogBytes name, uint64_t position, uint64_t lag);
import "C"

import (
	"runtime/cgo"
	"unsafe"
)

// ConsumerStats say where a named consumer is.
type ConsumerStats struct {
	// Name is the consumer's name.
	Name string
	// Position is its first record that is not acknowledged.
	Position uint64
	// Lag is the number of records from there on.
	Lag uint64
	// Worker has the figures of the last worker that this handle created for it, or is nil.
	Worker *WorkerStats
}

// Consumers lists the named consumers, open or not.
func (s *Spool) Consumers() ([]ConsumerStats, error) {
	var list []ConsumerStats
	handle := cgo.NewHandle(&list)
	defer handle.Delete()
	err := s.call(func() *C.OplogError {
		return C.oplog_spool_consumers(s.handle, (*[0]byte)(C.oplogGoVisitConsumer), unsafe.Pointer(&handle))
	})
	for index := range list {
		if worker, ok := s.workers.Load(list[index].Name); ok {
			stats := worker.(*Worker).Stats()
			list[index].Worker = &stats
		}
	}
	return list, err
}

//export oplogGoVisitConsumer
func oplogGoVisitConsumer(context unsafe.Pointer, name C.OplogBytes, position, lag C.uint64_t) {
	list := (*cgo.Handle)(context).Value().(*[]ConsumerStats)
	*list = append(*list, ConsumerStats{Name: string(borrow(name)), Position: uint64(position), Lag: uint64(lag)})
}

// RemoveConsumer removes a consumer that is not open, so that it no longer holds records back, and
// says whether there was one.
func (s *Spool) RemoveConsumer(name string) (bool, error) {
	text, err := cString(name)
	if err != nil {
		return false, err
	}
	var existed C.bool
	err = s.call(func() *C.OplogError { return C.oplog_spool_remove_consumer(s.handle, text, &existed) })
	if existed {
		s.workers.Delete(name)
	}
	return bool(existed), err
}
