package oplogspool

// #include <oplog_spool.h>
import "C"

import "time"

// Stats are a spool's figures. Totals count from when it was opened.
type Stats struct {
	// Path is the spool's directory.
	Path string
	// WriteSeq is the last record that was put, or 0.
	WriteSeq uint64
	// ReadSeq is the oldest record that is not finished with.
	ReadSeq uint64
	// OldestSeq is the oldest record that can be read, which may be a retained one.
	OldestSeq uint64
	// SyncedSeq is the last record that a power loss cannot take.
	SyncedSeq uint64
	// Depth is the number of unread records.
	Depth uint64
	// Bytes is the disk space that is allocated to segments.
	Bytes uint64
	// SyncFailed says that the spool takes no more records until it is opened again.
	SyncFailed bool

	// MaxBytes is the cap on Bytes, or 0.
	MaxBytes uint64
	// Segments is the number of segment files.
	Segments uint64
	// UnreadBytes is the unread records' size on the disk.
	UnreadBytes uint64
	// OldestAge is how long ago the oldest unread record was put.
	OldestAge time.Duration
	// FreeBytes is the disk's free space, or -1 if it is not known.
	FreeBytes int64
	// RecordsWritten is the total of records that were put.
	RecordsWritten uint64
	// RecordsRead is the total of records that reads have returned.
	RecordsRead uint64
	// FullPuts is the total of puts that failed for lack of free space.
	FullPuts uint64
	// WaitingPuts is the number of puts that are waiting for free space.
	WaitingPuts uint64
	// Syncs is the total of syncs of new records.
	Syncs uint64
	// SyncTime is the time that those took.
	SyncTime time.Duration
	// Errors are the totals of failures.
	Errors ErrorCounts
	// LastError is the message of the last failure, or empty.
	LastError string
	// Consumers are the named consumers, in the order of their names.
	Consumers []ConsumerStats
}

// ErrorCounts say how often each operation has failed. Advance includes acknowledgements, and Upkeep is
// the checkpoints and removals of segments, which are retried.
type ErrorCounts struct {
	Put, Read, Advance, Sync, Upkeep uint64
}

// Stats returns the spool's figures. After a close they are the last ones, without Consumers,
// UnreadBytes, OldestAge and FreeBytes.
func (s *Spool) Stats() Stats {
	var details C.OplogSpoolDetails
	mustSucceed(s.call(func() *C.OplogError { return C.oplog_spool_get_details(s.handle, &details) }))
	positions := s.getPositions()
	// This fails only after a close.
	consumers, _ := s.Consumers()
	return Stats{
		Path:           s.path,
		WriteSeq:       uint64(positions.write_seq),
		ReadSeq:        uint64(positions.read_seq),
		OldestSeq:      uint64(positions.oldest_seq),
		SyncedSeq:      uint64(positions.synced_seq),
		Depth:          uint64(positions.depth),
		Bytes:          uint64(positions.disk_bytes),
		SyncFailed:     bool(positions.sync_failed),
		MaxBytes:       uint64(details.max_bytes),
		Segments:       uint64(details.segments),
		UnreadBytes:    uint64(details.unread_bytes),
		OldestAge:      time.Duration(details.oldest_age_ns),
		FreeBytes:      int64(details.free_bytes),
		RecordsWritten: uint64(details.records_written),
		RecordsRead:    uint64(details.records_read),
		FullPuts:       uint64(details.full_puts),
		WaitingPuts:    uint64(details.waiting_puts),
		Syncs:          uint64(details.syncs),
		SyncTime:       time.Duration(details.sync_time_ns),
		Errors: ErrorCounts{
			Put:     uint64(details.put_errors),
			Read:    uint64(details.read_errors),
			Advance: uint64(details.advance_errors),
			Sync:    uint64(details.sync_errors),
			Upkeep:  uint64(details.upkeep_errors),
		},
		LastError: C.GoString(&details.last_error[0]),
		Consumers: consumers,
	}
}

func (s *Spool) getPositions() (positions C.OplogStats) {
	mustSucceed(s.call(func() *C.OplogError { return C.oplog_spool_stats(s.handle, &positions) }))
	return positions
}

// WorkerStats are a worker's figures. Totals count from when it was created.
type WorkerStats struct {
	// Successes is the total of attempts that succeeded.
	Successes uint64
	// Failures is the total of attempts that returned an error or panicked.
	Failures uint64
	// Interruptions is the number of attempts of the previous run that never returned.
	Interruptions uint64
	// DeadLetters is the total of records that were set aside.
	DeadLetters uint64
	// RunningHandlers is the number of handlers that are running.
	RunningHandlers uint64
	// RetryingRecords wait for their next attempt.
	RetryingRecords uint64
	// UnfinishedRecords are neither handled nor set aside.
	UnfinishedRecords uint64
	// HandlerTime is how long the oldest running handler has taken, to within half a second.
	HandlerTime time.Duration
	// LastError is the message of the last failure, whether of the handler or of the spool, or empty.
	LastError string
}

// Stats returns the worker's figures, even after it has stopped.
func (w *Worker) Stats() WorkerStats {
	var stats C.OplogWorkerStats
	mustSucceed(w.call(func() *C.OplogError { return C.oplog_worker_get_stats(w.handle, &stats) }))
	return WorkerStats{
		Successes:         uint64(stats.successes),
		Failures:          uint64(stats.failures),
		Interruptions:     uint64(stats.interruptions),
		DeadLetters:       uint64(stats.dead_letters),
		RunningHandlers:   uint64(stats.running_handlers),
		RetryingRecords:   uint64(stats.retrying_records),
		UnfinishedRecords: uint64(stats.unfinished_records),
		HandlerTime:       time.Duration(stats.handler_time_ns),
		LastError:         C.GoString(&stats.last_error[0]),
	}
}
