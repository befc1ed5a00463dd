package oplogspool

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"
)

const healthPollInterval = 250 * time.Millisecond

// CheckHealth returns nil if every shard is storing and delivering its events. Otherwise it returns
// [ErrStalled], with each such shard's number and cause, which may be the sink's error. The state
// is sampled four times a second until a shutdown, and each change is logged.
func (in *Ingest) CheckHealth() error {
	var stalls []error
	for index := range in.shards {
		if stall := in.shards[index].stall.Load(); stall != nil {
			stalls = append(stalls, *stall)
		}
	}
	return errors.Join(stalls...)
}

// shardHealth is what the monitor publishes about one shard.
type shardHealth struct {
	stall      atomic.Pointer[error]
	writeState atomic.Pointer[writeState]
}

// writeState fails the submits to a shard that cannot reopen. A shard that recovers gets a new one.
type writeState struct {
	// failed is closed after err is set.
	failed chan struct{}
	err    error
}

func newWriteState() *writeState {
	return &writeState{failed: make(chan struct{})}
}

// getWriteState selects the tenant's shard by FNV-1a, which the directory's format fixes.
func (in *Ingest) getWriteState(tenant string) *writeState {
	hash := fnv.New32a()
	hash.Write([]byte(tenant))
	return in.shards[hash.Sum32()%uint32(len(in.shards))].writeState.Load()
}

// sinkFailures passes each shard's latest sink error to the monitor.
type sinkFailures struct {
	byShard sync.Map
}

func (f *sinkFailures) recordError(shard uint32, err error) {
	// Delivery continues after a rejection.
	if rejection := (*eventError)(nil); !errors.As(err, &rejection) || !rejection.isFinal || rejection.seq == 0 {
		f.byShard.Store(shard, err)
	}
}

func (f *sinkFailures) takeError(shard uint32) error {
	stored, _ := f.byShard.LoadAndDelete(shard)
	err, _ := stored.(error)
	return err
}

func (in *Ingest) startMonitor(dir string, failures *sinkFailures) {
	in.shards = make([]shardHealth, in.countShards())
	monitors := make([]shardMonitor, len(in.shards))
	for index, stats := range in.getShardStats() {
		in.shards[index].writeState.Store(newWriteState())
		// Totals start at 0, so failures from before this sample still count.
		previous := ShardStats{LastConfirmedSeq: stats.LastConfirmedSeq}
		monitors[index] = shardMonitor{dir: dir, shard: uint32(index), health: &in.shards[index], failures: failures, previous: previous}
	}
	var ctx context.Context
	ctx, in.stopMonitor = context.WithCancel(context.Background())
	go in.monitorShards(ctx, monitors)
}

// monitorShards runs until a shutdown. Its reference also keeps the finalizer from stopping delivery.
func (in *Ingest) monitorShards(ctx context.Context, monitors []shardMonitor) {
	for {
		select {
		case <-time.After(healthPollInterval):
		case <-ctx.Done():
		}
		allStats := in.getShardStats()
		// Checked after the sample, so that IsClosing never stands for a shutdown.
		if ctx.Err() != nil {
			// The library now rejects each submit with ErrClosed.
			for index := range in.shards {
				in.shards[index].writeState.Store(newWriteState())
			}
			return
		}
		for index, stats := range allStats {
			monitors[index].updateHealth(stats)
		}
	}
}

type stallKind int

const (
	noStall stallKind = iota
	reopenStall
	copyStall
	writeStall
	sinkStall
	storageStall
)

// shardMonitor derives one shard's health from consecutive samples of its stats.
type shardMonitor struct {
	dir      string
	shard    uint32
	health   *shardHealth
	failures *sinkFailures

	previous     ShardStats
	previousKind stallKind
	// failedAtProgress is FailedDeliveries when delivery last advanced or had nothing to do.
	failedAtProgress  uint64
	previousSinkError error
	// sinkError caused the last failed delivery. It is nil if the cause was not the sink.
	sinkError error
}

func (m *shardMonitor) updateHealth(stats ShardStats) {
	if stats.LastConfirmedSeq != m.previous.LastConfirmedSeq || stats.UndeliveredEvents == 0 {
		m.failedAtProgress = stats.FailedDeliveries
	}
	newSinkError := m.failures.takeError(m.shard)
	if stats.FailedDeliveries != m.previous.FailedDeliveries {
		// The library counts a failure after the sink returns, which can be one sample later.
		if m.sinkError = newSinkError; newSinkError == nil {
			m.sinkError = m.previousSinkError
		}
	}
	m.previousSinkError = newSinkError
	if lostCount := stats.LostEvents - m.previous.LostEvents; lostCount > 0 {
		writeLog(slog.LevelError, fmt.Sprintf("the sink lost %d events, which are no longer retained", lostCount), "dir", m.dir, "shard", m.shard)
	}

	kind, cause := m.diagnoseStall(stats)
	var stall error
	if kind == noStall {
		m.health.stall.Store(nil)
	} else {
		stall = fmt.Errorf("shard %d of %q is %w: %w", m.shard, m.dir, ErrStalled, cause)
		m.health.stall.Store(&stall)
	}
	if kind != m.previousKind {
		if kind == reopenStall {
			state := m.health.writeState.Load()
			state.err = stall
			close(state.failed)
		} else if m.previousKind == reopenStall {
			m.health.writeState.Store(newWriteState())
		}
		if kind == noStall {
			writeLog(slog.LevelInfo, "the shard has recovered", "dir", m.dir, "shard", m.shard)
		} else {
			writeLog(slog.LevelError, "the shard is stalled", "dir", m.dir, "shard", m.shard, "cause", cause)
		}
	}
	m.previous, m.previousKind = stats, kind
}

func (m *shardMonitor) diagnoseStall(stats ShardStats) (stallKind, error) {
	switch {
	// A shard whose directory is intact normally reopens between two samples.
	case stats.SyncFailed && m.previous.SyncFailed:
		return reopenStall, fmt.Errorf("%w and it cannot reopen: check that the directory exists and its disk works", ErrSyncFailed)
	case stats.IsClosing:
		return copyStall, errors.New("the sink has later events, so the directory is a copy or a restored backup: open it again")
	case stats.CannotWrite:
		return writeStall, errors.New("a write failed: check the disk's free space and MaxBytes")
	case stats.FailedDeliveries == m.failedAtProgress:
		return noStall, nil
	case m.sinkError != nil:
		return sinkStall, fmt.Errorf("the sink failed: %w", m.sinkError)
	}
	return storageStall, fmt.Errorf("event %d is corrupt or missing, or its state cannot be stored: run `oplog-spool verify %s`",
		stats.LastConfirmedSeq+1, m.dir)
}
