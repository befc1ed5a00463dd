package oplogspool

// #include <oplog_spool.h>
import "C"

import "time"

// Options say how a spool is opened. The zero value of each field is its default.
type Options struct {
	// SyncEachPut makes a put return only once a power loss cannot take it. Concurrent puts share
	// their syncs.
	SyncEachPut bool
	// Compress compresses full segments with LZ4.
	Compress bool
	// PositionedWrites writes with system calls, and never through a memory map.
	PositionedWrites bool
	// MustExist makes an absent spool [ErrNotFound]. By default it is created.
	MustExist bool
	// SyncInterval is how often the spool syncs in the background. The default is a second.
	SyncInterval time.Duration
	// SegmentBytes is the size at which a new segment starts. The default is 64 MiB.
	SegmentBytes uint64
	// MaxBytes caps the segments' bytes. At the cap, a put fails with [ErrFull].
	MaxBytes uint64
	// RetainFor keeps consumed records for this long.
	RetainFor time.Duration
	// RetainBytes keeps consumed segments up to this size.
	RetainBytes uint64
}

func (o Options) translate() (C.OplogOptions, error) {
	if o.SyncInterval < 0 || o.RetainFor < 0 {
		return C.OplogOptions{}, invalid("SyncInterval and RetainFor cannot be negative")
	}
	return C.OplogOptions{
		sync_each_put:     C.bool(o.SyncEachPut),
		compress:          C.bool(o.Compress),
		positioned_writes: C.bool(o.PositionedWrites),
		must_exist:        C.bool(o.MustExist),
		sync_interval_ms:  milliseconds(o.SyncInterval),
		segment_bytes:     C.uint64_t(o.SegmentBytes),
		max_bytes:         C.uint64_t(o.MaxBytes),
		retain_ms:         milliseconds(o.RetainFor),
		retain_bytes:      C.uint64_t(o.RetainBytes),
	}, nil
}

// IngestOptions say how an ingest directory is opened. The zero value of each field is its default,
// and the bounds are for each shard.
type IngestOptions struct {
	// Shards is the number of shards. By default a new directory gets 8, and an old one keeps its own.
	Shards uint32
	// FailWhenFull makes an event that cannot be written, as on a full disk, fail with
	// [ErrNotWritten]. By default it waits for room.
	FailWhenFull bool
	// QueueEvents is the most events that are accepted and not yet synced. The default is 32,768.
	QueueEvents int
	// QueueBytes is the most bytes that those take. The default is 8 MiB.
	QueueBytes int
	// BatchEvents is the most events in a batch, as written and as delivered. The default is 256.
	BatchEvents int
	// Spool holds the options of each shard's spool.
	Spool Options
}

func (o IngestOptions) translate() (C.OplogIngestOptions, error) {
	if o.QueueEvents < 0 || o.QueueBytes < 0 || o.BatchEvents < 0 {
		return C.OplogIngestOptions{}, invalid("QueueEvents, QueueBytes and BatchEvents cannot be negative")
	}
	spool, err := o.Spool.translate()
	return C.OplogIngestOptions{
		shards:         C.uint32_t(o.Shards),
		fail_when_full: C.bool(o.FailWhenFull),
		queue_events:   C.size_t(o.QueueEvents),
		queue_bytes:    C.size_t(o.QueueBytes),
		batch_events:   C.size_t(o.BatchEvents),
		spool:          spool,
	}, err
}
