package oplogspool_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	oplogspool "oplog-spool/bindings/go"
)

const testTimeout = 20 * time.Second

func waitUntil(t *testing.T, condition func() bool) {
	t.Helper()
	for start := time.Now(); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Since(start) > testTimeout {
			t.Fatalf("the condition is still false after %v", testTimeout)
		}
	}
}

// captureLog redirects the standard logger, and returns a function that counts a substring in it.
func captureLog(t *testing.T) (countInLog func(substring string) int) {
	file := must(os.Create(t.TempDir() + "/log"))
	log.SetOutput(file)
	t.Cleanup(func() {
		log.SetOutput(os.Stderr)
		check(file.Close())
	})
	return func(substring string) int { return strings.Count(string(must(os.ReadFile(file.Name()))), substring) }
}

func TestGarbageCollectionDoesNotStopDelivery(t *testing.T) {
	dir, collected := store(t, oneShard, make([]string, 5000)...), make(chan struct{})
	var deliveredCount atomic.Int64
	must(oplogspool.OpenIngest(dir, oplogspool.SinkFunc(func(_ context.Context, events []oplogspool.Event) error {
		<-collected
		deliveredCount.Add(int64(len(events)))
		return nil
	}), oneShard))
	for round := 0; round < 5; round++ {
		runtime.GC()
		time.Sleep(20 * time.Millisecond)
	}
	close(collected)
	waitUntil(t, func() bool { return deliveredCount.Load() == 5000 })
}

func TestCorruptEventIsLoggedAndFailsTheHealthCheck(t *testing.T) {
	countInLog, options := captureLog(t), oplogspool.IngestOptions{Shards: 1, BatchEvents: 1}
	dir := store(t, options, "first", "second", "third")
	damage(t, dir+"/shard-000", []byte("second"))
	ingest := openIngest(t, dir, &collector{}, options)
	waitUntil(t, func() bool { return countInLog(`cause="event 2 is corrupt`) > 0 })
	wantKind(t, ingest.CheckHealth(), oplogspool.ErrStalled)
	must(ingest.Submit(background, "tenant", []byte("still stored")))
}

func TestSinkOutageIsLoggedOnceAndClears(t *testing.T) {
	countInLog, outage := captureLog(t), errors.New("connection refused")
	var hasRecovered atomic.Bool
	ingest := openIngest(t, t.TempDir(), oplogspool.SinkFunc(func(context.Context, []oplogspool.Event) error {
		if hasRecovered.Load() {
			return nil
		}
		return outage
	}), oneShard)
	check(ingest.CheckHealth())
	must(ingest.Submit(background, "tenant", nil))
	// The eighth attempt comes after 1.27 s, which is several samples.
	waitUntil(t, func() bool { return errors.Is(ingest.CheckHealth(), outage) && ingest.Stats().FailedDeliveries >= 8 })
	hasRecovered.Store(true)
	waitUntil(t, func() bool { return countInLog("has recovered") == 1 })
	check(ingest.CheckHealth())
	wantEqual(t, countInLog(`cause="the sink failed: connection refused"`), 1)
}

func TestSubmitFailsWhileItsShardDirectoryIsMissing(t *testing.T) {
	countInLog, dir := captureLog(t), t.TempDir()
	ctx, cancel := context.WithTimeout(background, testTimeout)
	defer cancel()
	ingest := openIngest(t, dir, &collector{}, oplogspool.IngestOptions{})
	shard := must(ingest.Submit(ctx, "tenant", nil)).Shard
	shardDirectory := fmt.Sprintf("%s/shard-%03d", dir, shard)
	check(os.Rename(shardDirectory, dir+"/moved"))

	// The first submit's own sync may fail. The next is queued, or finds the failure.
	wantEqual(t, errorOf(ingest.Submit(ctx, "tenant", nil)) != nil, true)
	wantKind(t, errorOf(ingest.Submit(ctx, "tenant", nil)), oplogspool.ErrSyncFailed)
	err := errorOf(ingest.Submit(ctx, "tenant", nil))
	wantKind(t, err, oplogspool.ErrSyncFailed)
	wantEqual(t, errors.Is(err, oplogspool.ErrUnknown), false)
	wantKind(t, ingest.Enqueue("tenant", nil), oplogspool.ErrSyncFailed)
	wantKind(t, ingest.CheckHealth(), oplogspool.ErrStalled)
	waitUntil(t, func() bool { return countInLog("and it cannot reopen") == 1 })
	wantEqual(t, must(ingest.Submit(ctx, "acme", nil)).Shard != shard, true)

	check(os.Rename(dir+"/moved", shardDirectory))
	waitUntil(t, func() bool { return errorOf(ingest.Submit(ctx, "tenant", nil)) == nil })
	waitUntil(t, func() bool { return ingest.CheckHealth() == nil })
}

func TestFullShardFailsTheHealthCheck(t *testing.T) {
	countInLog := captureLog(t)
	ingest := openFullIngest(t)
	waitUntil(t, func() bool { return countInLog("a write failed") == 1 })
	wantKind(t, ingest.CheckHealth(), oplogspool.ErrStalled)
	wantKind(t, ingest.Shutdown(briefly(t)), oplogspool.ErrUnknown)
}

// emptySink reports that it has no events, whatever it has confirmed.
type emptySink struct{ collector }

func (*emptySink) LastConfirmed(context.Context, string, uint32) (uint64, bool, error) {
	return 0, true, nil
}

func TestEventsThatTheSinkLostAreCountedAndLogged(t *testing.T) {
	countInLog, sink := captureLog(t), &emptySink{}
	ingest := openIngest(t, store(t, oneShard, "a", "b"), sink, oneShard)
	sink.delivered(ingest)
	check(ingest.AskSinkAgain())
	waitUntil(t, func() bool { return countInLog("the sink lost 2 events") == 1 })
	wantEqual(t, ingest.Stats().LostEvents, 2)
}

func TestRestoredBackupFailsTheHealthCheck(t *testing.T) {
	countInLog := captureLog(t)
	// The sink has event 1, which this directory never stored.
	ingest := openIngest(t, t.TempDir(), &forgetful{}, oneShard)
	waitUntil(t, func() bool { return countInLog("restored backup: open it again") == 1 })
	wantKind(t, ingest.CheckHealth(), oplogspool.ErrStalled)
}

// slowSink fails its first LastConfirmed, and then blocks in Deliver.
type slowSink struct{ hasFailed atomic.Bool }

func (s *slowSink) LastConfirmed(context.Context, string, uint32) (uint64, bool, error) {
	if s.hasFailed.Swap(true) {
		return 0, false, nil
	}
	return 0, false, os.ErrDeadlineExceeded
}

func (*slowSink) Deliver(ctx context.Context, _ []oplogspool.Event) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestSinkFailureIsNotReportedAsCorruption(t *testing.T) {
	countInLog, sink := captureLog(t), &slowSink{}
	ingest := openIngest(t, store(t, oneShard, "a"), sink, oneShard)
	waitUntil(t, func() bool { return countInLog("is stalled") > 0 })
	wantKind(t, ingest.CheckHealth(), os.ErrDeadlineExceeded)
}
