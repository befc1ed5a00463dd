package oplogspool

// #include <oplog_spool.h>
import "C"

import (
	"context"
	"fmt"
	"runtime"
)

// Ingest stores events in shards by tenant, syncs them in batches, and hands them to a [Sink]. It
// runs until [Ingest.Shutdown], whether or not the program keeps a reference to it.
type Ingest struct {
	handle   *C.OplogIngest
	gate     gate
	stopSink context.CancelFunc
	// stopMonitor ends the goroutine of monitorShards.
	stopMonitor context.CancelFunc
	shards      []shardHealth
}

// Receipt says where an event is stored.
type Receipt struct {
	// Shard is the shard of the event's tenant.
	Shard uint32
	// Seq is the event's number in that shard.
	Seq uint64
}

// OpenIngest opens or creates the ingest directory dir, and starts delivering what it holds. If sink
// is nil, events stay until a later run has one.
func OpenIngest(dir string, sink Sink, options IngestOptions) (*Ingest, error) {
	defer flushLog()
	path, err := cString(dir)
	if err != nil {
		return nil, err
	}
	translated, err := options.translate()
	if err != nil {
		return nil, err
	}
	sinkContext, stopSink := context.WithCancel(context.Background())
	var handle *C.OplogIngest
	failures := &sinkFailures{}
	if err := takeError(C.oplog_ingest_open(path, &translated, sinkTable(sinkContext, sink, failures), &handle)); err != nil {
		stopSink()
		return nil, err
	}
	in := &Ingest{handle: handle, gate: newGate(), stopSink: stopSink}
	runtime.SetFinalizer(in, func(in *Ingest) { go C.oplog_ingest_free(in.handle) })
	in.startMonitor(dir, failures)
	return in, nil
}

func (in *Ingest) call(function func() *C.OplogError) error {
	return in.gate.call(in, function)
}

func (in *Ingest) submit(state *writeState, tenant string, body []byte, future **C.OplogFuture) error {
	if isClosed(state.failed) {
		return state.err
	}
	return in.call(func() *C.OplogError {
		return C.oplog_ingest_submit(in.handle, cText(tenant), C.size_t(len(tenant)), cBytes(body), C.size_t(len(body)), future)
	})
}

// Submit stores an event, and waits until a power loss cannot take it. If the tenant's queue is
// full, it fails at once with [ErrFull]. If its shard cannot reopen after a failed sync, it fails
// with [ErrSyncFailed], and also with [ErrUnknown] if it was already waiting.
//
// If ctx ends during the wait, the event may still be stored and delivered, and the error is both
// the context's and [ErrUnknown]. After an error that is not ErrUnknown, the event is not stored.
func (in *Ingest) Submit(ctx context.Context, tenant string, body []byte) (Receipt, error) {
	if err := ctx.Err(); err != nil {
		return Receipt{}, err
	}
	defer runtime.KeepAlive(in)
	state := in.getWriteState(tenant)
	var future *C.OplogFuture
	if err := in.submit(state, tenant, body, &future); err != nil {
		return Receipt{}, err
	}
	outcome, err := in.gate.await(ctx, future, state.failed)
	if err == errInterrupted {
		err = fmt.Errorf("%w: %w", ErrUnknown, state.err)
	} else if err != nil && err == ctx.Err() {
		err = fmt.Errorf("%w: %w", ErrUnknown, err)
	}
	return Receipt{uint32(outcome.shard), uint64(outcome.seq)}, err
}

// Enqueue is like [Ingest.Submit], but returns as soon as the event is queued in memory. A crash
// can then lose it. So can a full disk with [IngestOptions.FailWhenFull], which only
// [IngestStats.UnwrittenEvents] shows.
func (in *Ingest) Enqueue(tenant string, body []byte) error {
	return in.submit(in.getWriteState(tenant), tenant, body, nil)
}

// WaitDelivered waits until no event is queued or awaits the sink.
func (in *Ingest) WaitDelivered(ctx context.Context) error {
	return pollUntil(ctx, func() (bool, error) {
		var isDelivered C.bool
		err := in.call(func() *C.OplogError { return C.oplog_ingest_wait_delivered(in.handle, 0, &isDelivered) })
		return bool(isDelivered), err
	})
}

// AskSinkAgain has each shard ask a [ResumingSink] again where it is, as after a reconnection.
func (in *Ingest) AskSinkAgain() error {
	return in.call(func() *C.OplogError { return C.oplog_ingest_ask_sink_again(in.handle) })
}
