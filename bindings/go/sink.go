package oplogspool

import (
	"context"
	"fmt"
	"time"
)

// Event is an event as a sink gets it. The sink may keep it.
type Event struct {
	// Instance is the ingest directory's ID.
	Instance string
	// Shard is the shard of the event's tenant.
	Shard uint32
	// Seq is the event's number in that shard.
	Seq uint64
	// Time is when it was submitted, to the millisecond.
	Time time.Time
	// Tenant is its tenant's ID.
	Tenant string
	// Body is what was submitted.
	Body []byte
}

// Key returns the event's idempotence key, which is the same each time that it is delivered.
func (e Event) Key() string {
	return fmt.Sprintf("%s-%d-%d", e.Instance, e.Shard, e.Seq)
}

// Sink is where synced events go. Each shard makes one call at a time, and shards call at once.
type Sink interface {
	// Deliver takes the next events of one shard, in order. Returning nil confirms them all. After
	// an error or a panic they all come again, unless the error is from [Retry] or [Reject].
	Deliver(ctx context.Context, events []Event) error
}

// SinkFunc makes a function a [Sink].
type SinkFunc func(ctx context.Context, events []Event) error

// Deliver calls f.
func (f SinkFunc) Deliver(ctx context.Context, events []Event) error { return f(ctx, events) }

// ResumingSink is a sink that can tell what it has. Events that it has are then not delivered again,
// and retained ones that it has lost are.
type ResumingSink interface {
	Sink
	// LastConfirmed returns the number of the shard's last event that the sink has, which is 0 if it
	// has none, and whether it can tell.
	LastConfirmed(ctx context.Context, instance string, shard uint32) (seq uint64, known bool, err error)
}

// HolePassingSink is a sink that decides about events that were lost to damage. Any other sink's
// shard stops at them.
type HolePassingSink interface {
	Sink
	// PassesHole says whether to go on without count events from firstSeq.
	PassesHole(ctx context.Context, instance string, shard uint32, firstSeq, count uint64) bool
}

type eventError struct {
	seq     uint64
	isFinal bool
	reason  error
}

func (e *eventError) Error() string { return fmt.Sprint(e.reason) }
func (e *eventError) Unwrap() error { return e.reason }

// Retry is the error that confirms the events before this one, and has the rest delivered again.
func Retry(event Event, reason error) error {
	return &eventError{event.Seq, false, reason}
}

// Reject is the error that confirms the events before this one, and sets this one aside for good as
// a dead letter. Delivery goes on after it.
func Reject(event Event, reason error) error {
	return &eventError{event.Seq, true, reason}
}
