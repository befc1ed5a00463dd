package oplogspool_test

import (
	"fmt"
	"runtime"
	"runtime/pprof"
	"sync/atomic"
	"testing"
	"time"

	oplogspool "oplog-spool/bindings/go"
)

func TestACloseMayRaceWithAnything(t *testing.T) {
	for round := 0; round < 30; round++ {
		spool := open(t, oplogspool.Options{SyncEachPut: round%2 == 1})
		consumer := must(spool.Consumer("reader"))
		var stored atomic.Uint64
		count := func(err error) error {
			if err == nil {
				stored.Add(1)
			}
			return err
		}
		calls := []func() error{
			func() error { return count(spool.Put(document(1))) },
			func() error { return count(errorOf(spool.PutBatch(documents(0, 1)))) },
			func() error { return count(errorOf(spool.PutContext(background, document(1)))) },
			func() error { return errorOf(spool.ReadBatch(10)) },
			func() error { return errorOf(spool.ReadAll()) },
			func() error { return errorOf(spool.LastWriteData()) },
			func() error { return errorOf(spool.Depth()) },
			func() error { return errorOf(spool.Consumers()) },
			func() error { return errorOf(consumer.ReadBatch(background, 10)) },
			func() error { return spool.Sync(background) },
		}
		wait := inParallel(2*len(calls), func(index int) {
			for {
				if err := calls[index/2](); err != nil {
					wantKind(t, err, oplogspool.ErrClosed)
					return
				}
				runtime.Gosched()
			}
		})
		time.Sleep(time.Duration(round) * 200 * time.Microsecond)
		var closes atomic.Int32
		inParallel(2, func(int) {
			if err := spool.Close(); err != nil {
				wantKind(t, err, oplogspool.ErrClosed)
				return
			}
			closes.Add(1)
		})()
		wait()
		wantEqual(t, closes.Load(), 1)
		// The puts that succeeded are exactly those that are stored.
		wantEqual(t, must(reopen(t, spool.Stats().Path, oplogspool.Options{}).Depth()), stored.Load())
	}
}

func TestWaitingGoroutinesDoNotBecomeThreads(t *testing.T) {
	const goroutines = 2000
	plain, synced := open(t, oplogspool.Options{}), open(t, oplogspool.Options{SyncEachPut: true})
	full := open(t, oplogspool.Options{MaxBytes: 1 << 20})
	payload := fill(t, full)
	filled := must(full.Depth())
	drain, idle := must(full.Consumer("drain")), must(plain.Consumer("idle"))
	ingest := openIngest(t, t.TempDir(), nil, oplogspool.IngestOptions{})
	threads := pprof.Lookup("threadcreate")
	before := threads.Count()

	readers := inParallel(goroutines, func(int) { must(idle.ReadBatch(background, 1)) })
	blocked := inParallel(goroutines, func(int) { must(full.PutBytesContext(background, payload)) })
	time.Sleep(100 * time.Millisecond)
	inParallel(goroutines, func(index int) {
		check(synced.Put(document(index)))
		check(plain.WaitSynced(background, must(plain.PutBytes(nil))))
		check(plain.Sync(background))
		must(ingest.Submit(background, fmt.Sprint(index), nil))
		check(drain.AckBatch(must(drain.ReadBatch(background, 1))))
	})()
	readers()
	for drained := uint64(0); drained < filled; drained++ {
		check(drain.AckBatch(must(drain.ReadBatch(background, 1))))
	}
	blocked()
	if added, limit := threads.Count()-before, 20+10*runtime.GOMAXPROCS(0); added > limit {
		t.Errorf("%d threads were started, want at most %d", added, limit)
	}
}
