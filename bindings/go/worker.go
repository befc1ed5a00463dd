package oplogspool

// #include <oplog_spool.h>
//
// extern void oplogGoHandleRecord(size_t, OplogRecord *, OplogReply *);
import "C"

import (
	"context"
	"runtime"
	"runtime/cgo"
	"sync/atomic"
	"time"
)

// Handler handles one record, which it may keep. An error or a panic is a failed attempt.
type Handler func(ctx context.Context, record Record) error

// Permanent is the error of a [Handler] that makes its record a dead letter at once.
func Permanent(reason error) error {
	return &eventError{isFinal: true, reason: reason}
}

// WorkerOptions say how a worker runs. The zero value of each field is its default.
type WorkerOptions struct {
	// MaxAttempts makes a record a dead letter after this many failed attempts, counted across restarts.
	// By default there is no limit.
	MaxAttempts uint32
	// Concurrency is how many records are in progress at once, up to 1,024. Each takes a thread. The
	// default is 1, which keeps the records' order.
	Concurrency uint32
	// InitialBackoff is the delay after a record's first failure, which doubles with each further one.
	// The default is 100 ms.
	InitialBackoff time.Duration
	// MaxBackoff is the longest delay. The default is a minute.
	MaxBackoff time.Duration
	// SyncedOnly has the worker see a record only once it is synced, as [Spool.SyncedConsumer] does.
	SyncedOnly bool
}

// WorkerReport says what a worker's shutdown has left.
type WorkerReport struct {
	// RunningHandlers had not returned when the context ended.
	RunningHandlers int
	// UnfinishedRecords are left for the next run.
	UnfinishedRecords uint64
}

// Worker is a named consumer that calls a handler for each record. It acknowledges the record when the
// handler succeeds, and otherwise retries it with exponential backoff.
type Worker struct {
	handle     *C.OplogWorker
	gate       gate
	hasStarted atomic.Bool
	// ended is closed when the run has returned.
	ended chan struct{}
	// abandoned is cancelled when a shutdown runs out of time.
	abandoned context.Context
	abandon   context.CancelFunc
}

// Worker returns the worker of the consumer of this name, which is created if there is none. The name is
// [ErrLocked] until the worker has stopped.
func (s *Spool) Worker(name string, options WorkerOptions) (*Worker, error) {
	text, err := cString(name)
	if err != nil {
		return nil, err
	}
	if options.InitialBackoff < 0 || options.MaxBackoff < 0 {
		return nil, invalid("InitialBackoff and MaxBackoff cannot be negative")
	}
	translated := C.OplogWorkerOptions{
		max_attempts:       C.uint32_t(options.MaxAttempts),
		concurrency:        C.uint32_t(options.Concurrency),
		initial_backoff_ms: milliseconds(options.InitialBackoff),
		max_backoff_ms:     milliseconds(options.MaxBackoff),
		synced_only:        C.bool(options.SyncedOnly),
	}
	var handle *C.OplogWorker
	if err := s.call(func() *C.OplogError { return C.oplog_spool_worker(s.handle, text, &translated, &handle) }); err != nil {
		return nil, err
	}
	// The warning about an interrupted record must be written before that record crashes the process again.
	flushLog()
	w := &Worker{handle: handle, gate: s.gate, ended: make(chan struct{})}
	w.abandoned, w.abandon = context.WithCancel(context.Background())
	runtime.SetFinalizer(w, func(w *Worker) { C.oplog_worker_free(w.handle) })
	s.workers.Store(name, w)
	return w, nil
}

func (w *Worker) call(function func() *C.OplogError) error {
	return w.gate.call(w, function)
}

// Run calls handler for each record, and returns nil once the spool is closed or the worker is shut down.
// If ctx ends, it starts no more attempts and returns ctx's error. Either way it waits for the running
// handlers. Their context has ctx's values, and is cancelled only when [Worker.Shutdown] runs out of time.
// A worker runs only once.
func (w *Worker) Run(ctx context.Context, handler Handler) error {
	if handler == nil {
		return invalid("the handler is nil")
	}
	if w.hasStarted.Swap(true) {
		return invalid("a worker runs only once; create another with Spool.Worker")
	}
	defer close(w.ended)
	defer flushLog()
	defer w.stop()
	if ctx.Err() != nil {
		return ctx.Err()
	}
	handlerContext, cancelHandlers := context.WithCancel(context.WithoutCancel(ctx))
	defer cancelHandlers()
	defer context.AfterFunc(w.abandoned, cancelHandlers)()
	defer context.AfterFunc(ctx, func() { w.stop() })()

	callback := cgo.NewHandle(func(record Record) error { return handler(handlerContext, record) })
	defer callback.Delete()
	if err := takeError(C.oplog_worker_run(w.handle, (*[0]byte)(C.oplogGoHandleRecord), C.size_t(callback))); err != nil {
		return err
	}
	return ctx.Err()
}

//export oplogGoHandleRecord
func oplogGoHandleRecord(callback C.size_t, record *C.OplogRecord, reply *C.OplogReply) {
	handler := cgo.Handle(callback).Value().(func(Record) error)
	buffer := make([]byte, 0, record.document.len)
	if err := catchPanic("handler", func() error { return handler(copyRecord(&buffer, record)) }); err != nil {
		fail(reply, err)
	}
}

// stop starts no more attempts, and returns at once.
func (w *Worker) stop() WorkerReport {
	var report C.OplogWorkerReport
	mustSucceed(w.call(func() *C.OplogError { return C.oplog_worker_shutdown(w.handle, 0, &report) }))
	return WorkerReport{int(report.running_handlers), uint64(report.unfinished_records)}
}

// Shutdown starts no more attempts, and waits until the running handlers have returned and their outcomes
// are stored. If ctx ends first, it cancels their context and returns ctx's error with the report. Call it
// before closing the spool, or their records come again.
func (w *Worker) Shutdown(ctx context.Context) (WorkerReport, error) {
	report := w.stop()
	if !w.hasStarted.Load() {
		return report, nil
	}
	select {
	case <-w.ended:
	case <-ctx.Done():
		if !isClosed(w.ended) {
			defer w.abandon()
			return w.stop(), ctx.Err()
		}
	}
	return w.stop(), nil
}

// WaitUntilIdle waits until every record, including resubmitted ones, is handled or set aside. It fails
// with [ErrClosed] if the run ends first.
func (w *Worker) WaitUntilIdle(ctx context.Context) error {
	return pollUntil(ctx, func() (bool, error) {
		hasEnded := isClosed(w.ended)
		var isIdle C.bool
		err := w.call(func() *C.OplogError { return C.oplog_worker_wait_until_idle(w.handle, 0, &isIdle) })
		if err == nil && hasEnded && !bool(isIdle) {
			err = &Error{kind: ErrClosed, message: "the worker has stopped with records unfinished"}
		}
		return bool(isIdle), err
	})
}
