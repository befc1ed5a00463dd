package oplogspool_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"testing"
	"time"

	oplogspool "oplog-spool/bindings/go"
)

func TestRecordsAreReadUntilTheyAreAdvancedPast(t *testing.T) {
	dir := t.TempDir() + "/a spool, süß"
	spool := must(oplogspool.Open(dir))
	wantEqual(t, must(spool.LastWriteData()), nil)
	wantEqual(t, must(spool.ReadBatch(5)), nil)
	check(spool.Put(document(0)))
	wantEqual(t, must(spool.PutBatch(documents(1, 5))), 2)
	must(spool.PutBatch(nil))
	wantEqual(t, must(spool.ReadBatch(2)), documents(0, 2))
	wantEqual(t, must(spool.ReadBatch(-1)), nil)
	check(spool.Advance(2))
	check(spool.Sync(background))
	stats := spool.Stats()
	wantEqual(t, []uint64{stats.WriteSeq, stats.ReadSeq, stats.OldestSeq, stats.SyncedSeq, stats.Depth}, []uint64{5, 3, 3, 5, 3})
	wantEqual(t, stats.Path == dir && stats.Bytes > 0 && !stats.SyncFailed, true)
	check(spool.Close())

	spool = must(oplogspool.Open(dir))
	wantEqual(t, must(spool.ReadAll()), documents(2, 5))
	wantEqual(t, must(spool.Depth()), 3)
	check(spool.Advance(3))
	wantEqual(t, must(spool.ReadAll()), nil)
	wantEqual(t, must(spool.LastWriteData()), document(4))
	check(spool.Delete())
	wantKind(t, errorOf(os.Stat(dir)), os.ErrNotExist)
}

func TestReadAllGoesPastTheLimitOfABatch(t *testing.T) {
	spool := open(t, oplogspool.Options{Compress: true, SegmentBytes: 4 << 20})
	for n := 0; n < 40; n++ {
		must(spool.PutBytes(bytes.Repeat([]byte{byte(n)}, 1<<20)))
	}
	all := must(spool.ReadAll())
	wantEqual(t, len(all), 40)
	for n, document := range all {
		wantEqual(t, document[1000], byte(n))
	}
}

func TestPayloadsAndRetainedRecordsComeBack(t *testing.T) {
	spool := open(t, oplogspool.Options{RetainFor: time.Hour})
	wantEqual(t, must(spool.PutBytes(nil)), 1)
	wantEqual(t, must(spool.PutBytesBatch([][]byte{{0, 0xff}, {}, []byte("text")})), 2)
	wantEqual(t, must(spool.PutContext(background, document(7))), 5)
	check(spool.Advance(5))
	var payloads [][]byte
	for index, record := range must(spool.ReadRecordsFrom(1, 10)) {
		wantEqual(t, record.Seq, uint64(index+1))
		payloads = append(payloads, record.Payload)
	}
	wantEqual(t, payloads, [][]byte{{}, {0, 0xff}, {}, []byte("text"), nil})
}

func TestSlicesBelongToTheCaller(t *testing.T) {
	spool := open(t, oplogspool.Options{})
	given := documents(0, 3)
	must(spool.PutBatch(given))
	clear(given[0])
	read := must(spool.ReadBatch(3))
	clear(read[1])
	wantEqual(t, must(spool.ReadBatch(3)), documents(0, 3))
	_ = append(read[1], 1, 2, 3)
	check(spool.Delete())
	runtime.GC()
	wantEqual(t, [][]byte{read[0], read[2]}, [][]byte{document(0), document(2)})
}

func TestAllocationsDoNotGrowWithABatch(t *testing.T) {
	spool := open(t, oplogspool.Options{})
	must(spool.PutBatch(documents(0, 5000)))
	// AllocsPerRun also counts the allocations of other goroutines, so the minimum is the read's own.
	allocations := func(size int) float64 {
		count := math.Inf(1)
		for attempt := 0; attempt < 20; attempt++ {
			count = min(count, testing.AllocsPerRun(1, func() { must(spool.ReadBatch(size)) }))
		}
		return count
	}
	wantEqual(t, allocations(5000), allocations(1))
	one := document(1)
	wantEqual(t, testing.AllocsPerRun(100, func() { check(spool.Put(one)) }), 0)
}

func TestWrongArgumentsChangeNothing(t *testing.T) {
	spool, dir := open(t, oplogspool.Options{}), t.TempDir()
	check(spool.Put(document(0)))
	for _, err := range []error{
		spool.Put(nil),
		spool.Put([]byte("not BSON")),
		errorOf(spool.PutBatch([][]byte{document(1), {}})),
		errorOf(spool.PutContext(background, document(1), nil)),
		spool.Advance(-1),
		spool.Advance(2),
		spool.WaitSynced(background, 2),
		errorOf(spool.Consumer("cut\x00short")),
		errorOf(spool.Consumer("")),
		errorOf(oplogspool.Open(dir + "/cut\x00short")),
		errorOf(oplogspool.OpenWithOptions(dir+"/new", oplogspool.Options{RetainFor: -1})),
	} {
		wantKind(t, err, oplogspool.ErrInvalid)
	}
	wantEqual(t, must(spool.ReadAll()), documents(0, 1))
	wantEqual(t, len(must(os.ReadDir(dir))), 0)
}

func TestADirectoryThatCannotBeOpenedSaysWhy(t *testing.T) {
	wantKind(t, errorOf(oplogspool.Open(open(t, oplogspool.Options{}).Stats().Path)), oplogspool.ErrLocked)
	wantKind(t, errorOf(oplogspool.OpenWithOptions(t.TempDir(), oplogspool.Options{MustExist: true})), oplogspool.ErrNotFound)
	for name, kind := range map[string]error{"q.diskqueue.meta.dat": oplogspool.ErrLegacy, "MANIFEST-000001": oplogspool.ErrForeign} {
		dir := t.TempDir()
		check(os.WriteFile(dir+"/"+name, []byte("1\n"), 0o600))
		wantKind(t, errorOf(oplogspool.Open(dir)), kind)
	}
}

func TestDamageIsReportedAndCanBePassed(t *testing.T) {
	options := oplogspool.Options{SegmentBytes: 64 << 10}
	spool := open(t, options)
	for n := 1; n <= 200; n++ {
		must(spool.PutBytes([]byte(fmt.Sprintf("record %03d%1000s", n, ""))))
	}
	check(spool.Close())
	damage(t, spool.Stats().Path, []byte("record 002"))

	spool = reopen(t, spool.Stats().Path, options)
	wantKind(t, errorOf(spool.ReadAll()), oplogspool.ErrCorrupt)
	consumer := must(spool.Consumer("reader"))
	wantEqual(t, len(must(consumer.TryReadBatch(10))), 1)
	var failure *oplogspool.Error
	if err := errorOf(consumer.TryReadBatch(10)); !errors.As(err, &failure) {
		t.Fatalf("got %v", err)
	}
	wantKind(t, failure, oplogspool.ErrCorrupt)
	check(consumer.SkipTo(failure.ResumeSeq))
	wantEqual(t, must(consumer.TryReadBatch(1))[0].Seq, failure.ResumeSeq)
}

// fill puts payloads until the spool refuses one, and returns such a payload.
func fill(t *testing.T, spool *oplogspool.Spool) []byte {
	for payload := make([]byte, 10_000); ; {
		if _, err := spool.PutBytes(payload); err != nil {
			wantKind(t, err, oplogspool.ErrFull)
			return payload
		}
	}
}

func TestAPutAtTheCapFailsOrWaits(t *testing.T) {
	for _, syncEachPut := range []bool{false, true} {
		spool := open(t, oplogspool.Options{MaxBytes: 1 << 20, SyncEachPut: syncEachPut})
		payload := fill(t, spool)
		full := spool.Stats().WriteSeq
		wantKind(t, errorOf(spool.PutBytes(make([]byte, 2<<20))), oplogspool.ErrTooLarge)
		wantKind(t, errorOf(spool.PutBytesContext(briefly(t), payload)), context.DeadlineExceeded)

		var seq uint64
		wait := inParallel(1, func(int) { seq = must(spool.PutBytesContext(background, payload)) })
		check(spool.Advance(int(full)))
		wait()
		wantEqual(t, seq, full+1)
		wantKind(t, errorOf(spool.ReadRecordsFrom(1, 1)), oplogspool.ErrReclaimed)
	}
}

func TestAPutIsSyncedWhenItIsAskedToBe(t *testing.T) {
	spool := open(t, oplogspool.Options{SyncInterval: time.Hour})
	seq := must(spool.PutBytes(nil))
	wantEqual(t, spool.Stats().SyncedSeq, 0)
	check(spool.WaitSynced(background, seq))
	wantEqual(t, spool.Stats().SyncedSeq, seq)

	each := open(t, oplogspool.Options{SyncInterval: time.Hour, SyncEachPut: true})
	inParallel(50, func(int) {
		first, seq := must(each.PutBatch(documents(0, 3))), must(spool.PutBytes(nil))
		if each.Stats().SyncedSeq < first+2 {
			t.Errorf("the batch at %d is not synced", first)
		}
		if check(spool.Sync(background)); spool.Stats().SyncedSeq < seq {
			t.Errorf("record %d is not synced", seq)
		}
	})()
}

func TestASpoolThatIsForgottenIsClosed(t *testing.T) {
	dir := t.TempDir()
	check(must(oplogspool.Open(dir)).Put(document(1)))
	for attempt := 0; attempt < 1000; attempt++ {
		runtime.GC()
		if spool, err := oplogspool.Open(dir); err == nil {
			wantEqual(t, must(spool.ReadAll()), documents(1, 2))
			check(spool.Close())
			return
		}
		time.Sleep(10 * time.Millisecond)
	}
	t.Fatal("it is still locked")
}
