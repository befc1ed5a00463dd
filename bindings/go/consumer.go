package oplogspool

// #include <oplog_spool.h>
import "C"

import (
	"context"
	"runtime"
)

// Consumer reads a spool from a stored position of its own, which is its first record that is not
// acknowledged. Goroutines that share it each get other records.
type Consumer struct {
	handle *C.OplogConsumer
	spool  *Spool

	// One call at a time may read or move the consumer. A read that is waiting for a record gives up
	// its turn to any call that is not going to wait.
	turn      chan struct{}
	turnAsked chan struct{}
	turnGiven chan struct{}
}

// Consumer returns the consumer of this name, which is made at the oldest unread record if there is
// none. A name can be open only once at a time, and is [ErrLocked] otherwise.
func (s *Spool) Consumer(name string) (*Consumer, error) {
	return s.consumer(name, false)
}

// SyncedConsumer is like [Spool.Consumer], but it sees a record only once it is synced. Use it where
// a record's number is a key elsewhere, since a power loss can give out unsynced numbers again.
func (s *Spool) SyncedConsumer(name string) (*Consumer, error) {
	return s.consumer(name, true)
}

func (s *Spool) consumer(name string, syncedOnly bool) (*Consumer, error) {
	text, err := cString(name)
	if err != nil {
		return nil, err
	}
	var handle *C.OplogConsumer
	err = s.call(func() *C.OplogError { return C.oplog_spool_consumer(s.handle, text, C.bool(syncedOnly), &handle) })
	if err != nil {
		return nil, err
	}
	c := &Consumer{handle, s, make(chan struct{}, 1), make(chan struct{}), make(chan struct{})}
	runtime.SetFinalizer(c, func(c *Consumer) { C.oplog_consumer_free(c.handle) })
	return c, nil
}

func (c *Consumer) call(function func() *C.OplogError) error {
	return c.spool.gate.call(c, function)
}

func (c *Consumer) callInTurn(function func() *C.OplogError) error {
	select {
	case c.turn <- struct{}{}:
	case c.turnAsked <- struct{}{}:
		<-c.turnGiven
	}
	defer func() { <-c.turn }()
	return c.call(function)
}

// ReadBatch waits for the next records, and returns up to max of them and 16 MiB. It moves past them
// in memory only, so those that are not acknowledged come again after a restart.
func (c *Consumer) ReadBatch(ctx context.Context, max int) ([]Record, error) {
	for ctx.Err() == nil {
		select {
		case c.turn <- struct{}{}:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		batch, err := c.readWhenReady(ctx, max)
		if err != errInterrupted {
			<-c.turn
			return takeRecords(batch), err
		}
		c.turnGiven <- struct{}{}
	}
	return nil, ctx.Err()
}

func (c *Consumer) readWhenReady(ctx context.Context, max int) (*C.OplogBatch, error) {
	var future *C.OplogFuture
	err := c.call(func() *C.OplogError { return C.oplog_consumer_read_when_ready(c.handle, count(max), &future) })
	if err != nil {
		return nil, err
	}
	outcome, err := c.spool.gate.await(ctx, future, c.turnAsked)
	return outcome.batch, err
}

// TryReadBatch is like [Consumer.ReadBatch], but returns no records where that would wait.
func (c *Consumer) TryReadBatch(max int) ([]Record, error) {
	var batch *C.OplogBatch
	err := c.callInTurn(func() *C.OplogError { return C.oplog_consumer_read(c.handle, count(max), &batch) })
	return takeRecords(batch), err
}

// Ack marks record seq as finished with. Records may be acknowledged in any order.
func (c *Consumer) Ack(seq uint64) error {
	return c.ack(seq, 1)
}

// AckBatch acknowledges each of the records, and no others.
func (c *Consumer) AckBatch(records []Record) error {
	for len(records) > 0 {
		first, run := records[0].Seq, 1
		for run < len(records) && records[run].Seq == first+uint64(run) {
			run++
		}
		if err := c.ack(first, run); err != nil {
			return err
		}
		records = records[run:]
	}
	return nil
}

func (c *Consumer) ack(first uint64, records int) error {
	return c.call(func() *C.OplogError { return C.oplog_consumer_ack(c.handle, C.uint64_t(first), C.uint64_t(records)) })
}

// Rewind goes back to the first record that is not acknowledged.
func (c *Consumer) Rewind() error {
	return c.callInTurn(func() *C.OplogError { return C.oplog_consumer_rewind(c.handle) })
}

// SkipTo gives up the records before seq that have not been read. After damage, pass it the
// [Error.ResumeSeq] of the read that failed.
func (c *Consumer) SkipTo(seq uint64) error {
	return c.callInTurn(func() *C.OplogError { return C.oplog_consumer_skip_to(c.handle, C.uint64_t(seq)) })
}

// Close ends the consumer's reads with [ErrClosed], and frees its name. Its position stays in the
// spool, and what it has read can still be acknowledged.
func (c *Consumer) Close() error {
	return c.callInTurn(func() *C.OplogError { return C.oplog_consumer_close(c.handle) })
}
