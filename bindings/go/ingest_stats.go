package oplogspool

// #include <oplog_spool.h>
import "C"

import "time"

// IngestStats are figures over all shards. Totals count from when the directory was opened.
type IngestStats struct {
	// QueuedEvents are accepted and not yet synced.
	QueuedEvents uint64
	// UndeliveredEvents are synced, and the sink has not confirmed them.
	UndeliveredEvents uint64
	// FailedBatches is the total of attempts to write that failed.
	FailedBatches uint64
	// UnwrittenEvents is the total of accepted events that [IngestOptions.FailWhenFull] gave up.
	UnwrittenEvents uint64
	// FailedDeliveries is the total of attempts to deliver that failed.
	FailedDeliveries uint64
	// DeadLetters is the number of events that were set aside.
	DeadLetters uint64
	// LostEvents is the total of events that a [ResumingSink] lost, and that were no longer retained.
	LostEvents uint64
	// Bytes is the disk space that is allocated to segments.
	Bytes uint64
	// DeliveryTime is how long the oldest call to the sink that is under way has taken.
	DeliveryTime time.Duration
	// Shards has each shard's figures, by its number.
	Shards []ShardStats
}

// ShardStats are one shard's figures and health.
type ShardStats struct {
	// Shard is its number.
	Shard uint32
	// Stall is why it cannot store or deliver events, as [Ingest.CheckHealth] reports it, or nil.
	Stall error
	// LastError is the message of the last failure to write, reopen or deliver, or empty.
	LastError string
	// CannotWrite says that a write has failed in the last five seconds, and none has succeeded since.
	CannotWrite bool
	// IsAtCap says that CannotWrite is due to [Options.MaxBytes], and not to the disk.
	IsAtCap bool
	// SyncFailed says that it stores nothing until it has reopened its directory.
	SyncFailed bool
	// IsClosing says that it rejects every event, after a shutdown or because the directory is a copy.
	IsClosing bool

	// These are the shard's part of the fields of [IngestStats].
	QueuedEvents, UndeliveredEvents, FailedBatches, UnwrittenEvents uint64
	FailedDeliveries, DeadLetters, LostEvents, Bytes                uint64
	DeliveryTime                                                    time.Duration

	// QueuedBytes is the size of the queued events as stored.
	QueuedBytes uint64
	// Flushes is the total of writes that were synced.
	Flushes uint64
	// FlushTime is the time that those took.
	FlushTime time.Duration
	// LastBatchID is the first event of the last batch that this run synced, or 0.
	LastBatchID uint64
	// LastConfirmedSeq is the last event that the sink has confirmed, or 0.
	LastConfirmedSeq uint64
	// RedeliveredEvents is the total of events that the sink had lost, and got again.
	RedeliveredEvents uint64
	// Rejections are the totals of events that were not accepted.
	Rejections Rejections
	// ShutdownPending is the number of events that a shutdown left not written or unknown.
	ShutdownPending uint64
}

// Rejections count the events that were not accepted, by reason.
type Rejections struct {
	TooManyEvents, TooManyBytes, TooLarge, ShuttingDown uint64
}

// Stats returns the figures, even after a shutdown.
func (in *Ingest) Stats() IngestStats {
	totals := IngestStats{Shards: in.getShardStats()}
	for _, shard := range totals.Shards {
		totals.QueuedEvents += shard.QueuedEvents
		totals.UndeliveredEvents += shard.UndeliveredEvents
		totals.FailedBatches += shard.FailedBatches
		totals.UnwrittenEvents += shard.UnwrittenEvents
		totals.FailedDeliveries += shard.FailedDeliveries
		totals.DeadLetters += shard.DeadLetters
		totals.LostEvents += shard.LostEvents
		totals.Bytes += shard.Bytes
		totals.DeliveryTime = max(totals.DeliveryTime, shard.DeliveryTime)
	}
	return totals
}

func (in *Ingest) countShards() int {
	var shardCount C.size_t
	mustSucceed(in.call(func() *C.OplogError { return C.oplog_ingest_get_shard_stats(in.handle, nil, 0, &shardCount) }))
	return int(shardCount)
}

func (in *Ingest) getShardStats() []ShardStats {
	found, shards := make([]C.OplogShardStats, len(in.shards)), make([]ShardStats, len(in.shards))
	var shardCount C.size_t
	mustSucceed(in.call(func() *C.OplogError {
		return C.oplog_ingest_get_shard_stats(in.handle, &found[0], C.size_t(len(found)), &shardCount)
	}))
	for index := range found {
		shards[index] = translateShardStats(&found[index])
		if stall := in.shards[index].stall.Load(); stall != nil {
			shards[index].Stall = *stall
		}
	}
	return shards
}

func translateShardStats(stats *C.OplogShardStats) ShardStats {
	return ShardStats{
		Shard:             uint32(stats.shard),
		LastError:         C.GoString(&stats.last_error[0]),
		CannotWrite:       bool(stats.cannot_write),
		IsAtCap:           bool(stats.is_at_cap),
		SyncFailed:        bool(stats.sync_failed),
		IsClosing:         bool(stats.is_closing),
		QueuedEvents:      uint64(stats.queued_events),
		UndeliveredEvents: uint64(stats.undelivered_events),
		FailedBatches:     uint64(stats.failed_batches),
		UnwrittenEvents:   uint64(stats.unwritten_events),
		FailedDeliveries:  uint64(stats.failed_deliveries),
		DeadLetters:       uint64(stats.dead_letters),
		LostEvents:        uint64(stats.lost_events),
		Bytes:             uint64(stats.disk_bytes),
		DeliveryTime:      time.Duration(stats.delivery_time_ns),
		QueuedBytes:       uint64(stats.queued_bytes),
		Flushes:           uint64(stats.flushes),
		FlushTime:         time.Duration(stats.flush_time_ns),
		LastBatchID:       uint64(stats.last_batch_id),
		LastConfirmedSeq:  uint64(stats.last_confirmed_seq),
		RedeliveredEvents: uint64(stats.redelivered_events),
		Rejections: Rejections{
			TooManyEvents: uint64(stats.rejected_too_many_events),
			TooManyBytes:  uint64(stats.rejected_too_many_bytes),
			TooLarge:      uint64(stats.rejected_too_large),
			ShuttingDown:  uint64(stats.rejected_shutting_down),
		},
		ShutdownPending: uint64(stats.shutdown_pending),
	}
}
