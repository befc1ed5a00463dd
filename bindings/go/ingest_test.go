package oplogspool_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	oplogspool "oplog-spool/bindings/go"
)

var oneShard = oplogspool.IngestOptions{Shards: 1}

func openIngest(t *testing.T, dir string, sink oplogspool.Sink, options oplogspool.IngestOptions) *oplogspool.Ingest {
	ingest := must(oplogspool.OpenIngest(dir, sink, options))
	t.Cleanup(func() { _ = ingest.Shutdown(background) })
	return ingest
}

// store leaves events in a directory of one shard, for a later run to deliver.
func store(t *testing.T, options oplogspool.IngestOptions, bodies ...string) string {
	dir := t.TempDir()
	ingest := openIngest(t, dir, nil, options)
	for _, body := range bodies {
		check(ingest.Enqueue("tenant", []byte(body)))
	}
	check(ingest.Shutdown(background))
	return dir
}

type collector struct {
	mutex  sync.Mutex
	events []oplogspool.Event
}

func (c *collector) Deliver(_ context.Context, events []oplogspool.Event) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.events = append(c.events, events...)
	return nil
}

// delivered waits for the ingest, and returns all that has come.
func (c *collector) delivered(ingest *oplogspool.Ingest) []oplogspool.Event {
	check(ingest.WaitDelivered(background))
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.events
}

func bodies(events []oplogspool.Event) (all []string) {
	for _, event := range events {
		all = append(all, string(event.Body))
	}
	return all
}

func TestEachTenantsEventsArriveOnceAndInOrder(t *testing.T) {
	sink, start := &collector{}, time.Now().Add(-time.Second)
	ingest := openIngest(t, t.TempDir(), sink, oplogspool.IngestOptions{})
	var receipts [20][50]oplogspool.Receipt
	inParallel(len(receipts), func(tenant int) {
		for n := range receipts[tenant] {
			receipts[tenant][n] = must(ingest.Submit(background, fmt.Sprint("é ", tenant), []byte{byte(n)}))
		}
	})()
	events, next := sink.delivered(ingest), [20]int{}
	wantEqual(t, len(events), 20*50)
	for _, event := range events {
		var tenant int
		must(fmt.Sscanf(event.Tenant, "é %d", &tenant))
		wantEqual(t, event.Body, []byte{byte(next[tenant])})
		wantEqual(t, oplogspool.Receipt{Shard: event.Shard, Seq: event.Seq}, receipts[tenant][next[tenant]])
		wantEqual(t, event.Time.After(start) && event.Time.Before(time.Now()), true)
		next[tenant]++
	}
}

func TestTheCommandShowsAnEventUnderTheSameKey(t *testing.T) {
	dir, sink := store(t, oneShard, "hello"), &collector{}
	var shown struct{ Key, Tenant, Body string }
	check(json.Unmarshal(command(nil, "events", dir), &shown))
	event := sink.delivered(openIngest(t, dir, sink, oneShard))[0]
	wantEqual(t, []string{shown.Key, shown.Tenant, shown.Body}, []string{event.Key(), "tenant", "hello"})
}

func TestASinkCanFailPanicRetryAndReject(t *testing.T) {
	log.SetOutput(io.Discard)
	defer log.SetOutput(os.Stderr)
	dir, seen, calls := store(t, oneShard, "a", "b", "c", "d"), &collector{}, 0
	sink := oplogspool.SinkFunc(func(ctx context.Context, events []oplogspool.Event) error {
		check(seen.Deliver(ctx, events[:1]))
		switch calls++; calls {
		case 1:
			return errors.New("down")
		case 2:
			panic("a bug")
		case 3:
			return oplogspool.Retry(events[1], errors.New("slow down"))
		case 4:
			return fmt.Errorf("wrapped: %w", oplogspool.Reject(events[1], errors.New("unwanted")))
		}
		return nil
	})
	ingest := openIngest(t, dir, sink, oneShard)
	wantEqual(t, bodies(seen.delivered(ingest)), []string{"a", "a", "a", "b", "d"})
	wantEqual(t, ingest.Stats().DeadLetters, 1)
	if letter := command(nil, "events", dir, "--dead-letters"); !bytes.Contains(letter, []byte("wrapped: unwanted")) {
		t.Errorf("got %s", letter)
	}
}

// forgetful has the first event and no other, whatever it has confirmed.
type forgetful struct{ collector }

func (*forgetful) LastConfirmed(context.Context, string, uint32) (uint64, bool, error) {
	return 1, true, nil
}

func TestASinkIsGivenOnlyWhatItLacks(t *testing.T) {
	options := oplogspool.IngestOptions{Shards: 1, Spool: oplogspool.Options{RetainFor: time.Hour}}
	sink := &forgetful{}
	ingest := openIngest(t, store(t, options, "a", "b"), sink, options)
	wantEqual(t, bodies(sink.delivered(ingest)), []string{"b"})
	check(ingest.AskSinkAgain())
	for start := time.Now(); len(sink.delivered(ingest)) < 2 && time.Since(start) < 10*time.Second; {
		time.Sleep(time.Millisecond)
	}
	wantEqual(t, bodies(sink.delivered(ingest)), []string{"b", "b"})
}

type tolerant struct{ collector }

func (sink *tolerant) PassesHole(ctx context.Context, _ string, _ uint32, firstSeq, count uint64) bool {
	return sink.Deliver(ctx, []oplogspool.Event{{Body: []byte(fmt.Sprint(count, " lost at ", firstSeq))}}) == nil
}

func TestASinkCanPassAHole(t *testing.T) {
	options := oplogspool.IngestOptions{Shards: 1, BatchEvents: 1}
	dir, sink := store(t, options, "first", "second", "third"), &tolerant{}
	shard := must(filepath.Glob(dir + "/shard-*"))[0]
	damage(t, shard, []byte("second"))
	command(nil, "repair", shard, "--apply")
	wantEqual(t, bodies(sink.delivered(openIngest(t, dir, sink, options))), []string{"first", "1 lost at 2", "third"})
}

func TestShutdownDoesNotWaitForTheSink(t *testing.T) {
	dir, entered, left := t.TempDir(), make(chan bool), make(chan bool)
	ingest := openIngest(t, dir, oplogspool.SinkFunc(func(ctx context.Context, _ []oplogspool.Event) error {
		close(entered)
		<-ctx.Done()
		close(left)
		return ctx.Err()
	}), oneShard)
	must(ingest.Submit(background, "tenant", []byte("kept")))
	<-entered
	wantKind(t, ingest.WaitDelivered(briefly(t)), context.DeadlineExceeded)
	check(ingest.Shutdown(background))
	<-left
	wantKind(t, errorOf(ingest.Submit(background, "tenant", nil)), oplogspool.ErrClosed)
	wantKind(t, ingest.WaitDelivered(background), oplogspool.ErrClosed)

	sink := &collector{}
	wantEqual(t, bodies(sink.delivered(openIngest(t, dir, sink, oneShard))), []string{"kept"})
}

func TestASubmitSaysWhetherTheEventMayBeStored(t *testing.T) {
	options := oplogspool.IngestOptions{Shards: 1, QueueEvents: 4, Spool: oplogspool.Options{MaxBytes: 1 << 20}}
	ingest := openIngest(t, t.TempDir(), nil, options)
	cancelled, cancel := context.WithCancel(background)
	cancel()
	wantEqual(t, errorOf(ingest.Submit(cancelled, "tenant", nil)), context.Canceled)
	wantKind(t, errorOf(ingest.Submit(background, "\xff", nil)), oplogspool.ErrInvalid)
	wantKind(t, errorOf(ingest.Submit(background, "tenant", make([]byte, 20<<20))), oplogspool.ErrTooLarge)

	var err error
	for err == nil {
		_, err = ingest.Submit(briefly(t), "tenant", make([]byte, 100_000))
	}
	wantKind(t, err, context.DeadlineExceeded)
	wantKind(t, err, oplogspool.ErrUnknown)
	for err = nil; err == nil; {
		err = ingest.Enqueue("tenant", make([]byte, 100_000))
	}
	wantKind(t, err, oplogspool.ErrFull)
	wantKind(t, ingest.Shutdown(briefly(t)), oplogspool.ErrUnknown)
}

func TestAShutdownMayRaceWithSubmits(t *testing.T) {
	dir := t.TempDir()
	ingest, stored := openIngest(t, dir, nil, oplogspool.IngestOptions{}), [50]int{}
	wait := inParallel(len(stored), func(index int) {
		for ; ; stored[index]++ {
			if _, err := ingest.Submit(background, fmt.Sprint(index), nil); err != nil {
				wantKind(t, err, oplogspool.ErrClosed)
				return
			}
		}
	})
	time.Sleep(50 * time.Millisecond)
	inParallel(2, func(int) { check(ingest.Shutdown(background)) })()
	wait()
	sink, delivered := &collector{}, [50]int{}
	for _, event := range sink.delivered(openIngest(t, dir, sink, oplogspool.IngestOptions{})) {
		var index int
		must(fmt.Sscan(event.Tenant, &index))
		delivered[index]++
	}
	wantEqual(t, delivered, stored)
}
