package oplogspool

// #include <oplog_spool.h>
//
// extern void oplogGoDeliver(size_t, OplogBytes, uint32_t, OplogEvent *, size_t, OplogReply *);
// extern bool oplogGoLastConfirmed(size_t, OplogBytes, uint32_t, uint64_t *, OplogReply *);
// extern bool oplogGoPassesHole(size_t, OplogBytes, uint32_t, uint64_t, uint64_t);
// extern void oplogGoRelease(size_t);
import "C"

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/cgo"
	"runtime/debug"
	"time"
	"unsafe"
)

// openSink is what the library's calls to a sink lead to.
type openSink struct {
	ctx      context.Context
	sink     Sink
	failures *sinkFailures
}

func sinkTable(ctx context.Context, sink Sink, failures *sinkFailures) *C.OplogSink {
	if sink == nil {
		return nil
	}
	table := &C.OplogSink{
		context: C.size_t(cgo.NewHandle(openSink{ctx, sink, failures})),
		deliver: (*[0]byte)(C.oplogGoDeliver),
		release: (*[0]byte)(C.oplogGoRelease),
	}
	if _, ok := sink.(ResumingSink); ok {
		table.last_confirmed = (*[0]byte)(C.oplogGoLastConfirmed)
	}
	if _, ok := sink.(HolePassingSink); ok {
		table.passes_hole = (*[0]byte)(C.oplogGoPassesHole)
	}
	return table
}

// catchPanic returns a panic in the user's code as an error. It must not unwind through the library's frames.
func catchPanic(role string, call func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the %s panicked: %v", role, cause)
			writeLog(slog.LevelError, "the "+role+" panicked", "cause", fmt.Sprint(cause), "stack", string(debug.Stack()))
		}
	}()
	return call()
}

// callSink tells the library how a call went.
func callSink(handle C.size_t, shard C.uint32_t, reply *C.OplogReply, call func(context.Context, Sink) error) {
	open := cgo.Handle(handle).Value().(openSink)
	if err := catchPanic("sink", func() error { return call(open.ctx, open.sink) }); err != nil {
		fail(reply, err)
		open.failures.recordError(uint32(shard), err)
	}
}

func fail(reply *C.OplogReply, err error) {
	about := &eventError{}
	// An Error method can panic, as on a nil pointer. Sprint recovers from that.
	message := fmt.Sprint(err)
	errors.As(err, &about)
	C.oplog_reply_fail(reply, C.uint64_t(about.seq), C.bool(about.isFinal), cText(message), C.size_t(len(message)))
}

// copyEvent copies an event's body to the end of buffer.
func copyEvent(buffer *[]byte, instance string, shard uint32, event *C.OplogEvent) Event {
	return Event{
		Instance: instance,
		Shard:    shard,
		Seq:      uint64(event.seq),
		Time:     time.UnixMilli(int64(event.time_ms)),
		Tenant:   string(borrow(event.tenant)),
		Body:     appendOwned(buffer, event.body),
	}
}

//export oplogGoDeliver
func oplogGoDeliver(handle C.size_t, instance C.OplogBytes, shard C.uint32_t, first *C.OplogEvent, count C.size_t, reply *C.OplogReply) {
	borrowed := unsafe.Slice(first, count)
	var size C.size_t
	for _, event := range borrowed {
		size += event.body.len
	}
	events, bodies := make([]Event, count), make([]byte, 0, size)
	instanceID := string(borrow(instance))
	for i := range borrowed {
		events[i] = copyEvent(&bodies, instanceID, uint32(shard), &borrowed[i])
	}
	callSink(handle, shard, reply, func(ctx context.Context, sink Sink) error {
		return sink.Deliver(ctx, events)
	})
}

//export oplogGoLastConfirmed
func oplogGoLastConfirmed(handle C.size_t, instance C.OplogBytes, shard C.uint32_t, seq *C.uint64_t, reply *C.OplogReply) (knows C.bool) {
	callSink(handle, shard, reply, func(ctx context.Context, sink Sink) error {
		last, known, err := sink.(ResumingSink).LastConfirmed(ctx, string(borrow(instance)), uint32(shard))
		*seq, knows = C.uint64_t(last), C.bool(known)
		return err
	})
	return knows
}

//export oplogGoPassesHole
func oplogGoPassesHole(handle C.size_t, instance C.OplogBytes, shard C.uint32_t, firstSeq, count C.uint64_t) (passes C.bool) {
	callSink(handle, shard, nil, func(ctx context.Context, sink Sink) error {
		passer := sink.(HolePassingSink)
		passes = C.bool(passer.PassesHole(ctx, string(borrow(instance)), uint32(shard), uint64(firstSeq), uint64(count)))
		return nil
	})
	return passes
}

//export oplogGoRelease
func oplogGoRelease(handle C.size_t) {
	cgo.Handle(handle).Delete()
}
