package oplogspool

// #include <oplog_spool.h>
//
// extern bool oplogGoVisitDeadLetter(size_t, OplogDeadLetter *);
import "C"

import (
	"runtime/cgo"
	"time"
)

// DeadLetter is a record that a worker gave up, an event that a sink rejected, or a hole that it passed.
type DeadLetter struct {
	// Worker is the name of the worker that set it aside, or empty in an ingest directory.
	Worker string
	// Shard is the shard that set it aside, or 0 for a worker's letter.
	Shard uint32
	// Seq is its original sequence number.
	Seq uint64
	// Count is 1, or the number of events that a hole has taken.
	Count uint64
	// Reason is the last error.
	Reason string
	// Attempts is the number of attempts that a worker made.
	Attempts uint32
	// SetAsideAt is when it became a dead letter.
	SetAsideAt time.Time
	// IsResubmitted says that it waits for its worker or shard to take it back.
	IsResubmitted bool
	// Record is a worker's record, or nil in an ingest directory.
	Record *Record
	// Event is the event, or nil for a hole or a worker's letter.
	Event *Event
}

// ListDeadLetters calls visit with each dead letter of the spool or ingest directory dir, which may be in
// use, until visit returns false. If some are damaged, it visits the others and then fails with [ErrCorrupt].
func ListDeadLetters(dir string, visit func(DeadLetter) bool) error {
	return callWithVisitor(dir, visit, func(path *C.char, visitor C.OplogDeadLetterVisitor, context C.size_t) *C.OplogError {
		return C.oplog_dead_letters_list(path, visitor, context)
	})
}

// ResubmitDeadLetters has the letters that filter selects delivered again, and returns their number. Only
// its own worker gets a record. An event is submitted again, and so gets a new key.
func ResubmitDeadLetters(dir string, filter func(DeadLetter) bool) (uint64, error) {
	var letterCount C.uint64_t
	err := callWithVisitor(dir, filter, func(path *C.char, visitor C.OplogDeadLetterVisitor, context C.size_t) *C.OplogError {
		return C.oplog_dead_letters_resubmit(path, visitor, context, &letterCount)
	})
	return uint64(letterCount), err
}

// PurgeDeadLetters deletes the letters that filter selects, and returns their number.
func PurgeDeadLetters(dir string, filter func(DeadLetter) bool) (uint64, error) {
	var letterCount C.uint64_t
	err := callWithVisitor(dir, filter, func(path *C.char, visitor C.OplogDeadLetterVisitor, context C.size_t) *C.OplogError {
		return C.oplog_dead_letters_purge(path, visitor, context, &letterCount)
	})
	return uint64(letterCount), err
}

// callWithVisitor returns a panic of visit as an error, and selects no letter after it.
func callWithVisitor(dir string, visit func(DeadLetter) bool, call func(*C.char, C.OplogDeadLetterVisitor, C.size_t) *C.OplogError) error {
	path, err := cString(dir)
	if err != nil {
		return err
	}
	if visit == nil {
		return invalid("the function is nil")
	}
	var panicError error
	callback := cgo.NewHandle(func(letter DeadLetter) (isSelected bool) {
		if panicError == nil {
			panicError = catchPanic("function", func() error {
				isSelected = visit(letter)
				return nil
			})
		}
		return isSelected
	})
	defer callback.Delete()
	if err := takeError(call(path, (*[0]byte)(C.oplogGoVisitDeadLetter), C.size_t(callback))); err != nil {
		return err
	}
	return panicError
}

//export oplogGoVisitDeadLetter
func oplogGoVisitDeadLetter(callback C.size_t, borrowed *C.OplogDeadLetter) C.bool {
	letter := DeadLetter{
		Worker:        string(borrow(borrowed.worker)),
		Shard:         uint32(borrowed.shard),
		Seq:           uint64(borrowed.seq),
		Count:         uint64(borrowed.count),
		Reason:        string(borrow(borrowed.reason)),
		Attempts:      uint32(borrowed.attempts),
		SetAsideAt:    time.UnixMilli(int64(borrowed.set_aside_at_ms)),
		IsResubmitted: bool(borrowed.is_resubmitted),
	}
	var buffer []byte
	if borrowed.event != nil {
		event := copyEvent(&buffer, string(borrow(borrowed.instance)), letter.Shard, borrowed.event)
		letter.Event = &event
	} else if borrowed.record != nil {
		record := copyRecord(&buffer, borrowed.record)
		letter.Record = &record
	}
	return C.bool(cgo.Handle(callback).Value().(func(DeadLetter) bool)(letter))
}
