package oplogspool_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	oplogspool "oplog-spool/bindings/go"
)

func TestEachConsumerKeepsItsFirstUnacknowledgedRecord(t *testing.T) {
	spool := open(t, oplogspool.Options{})
	search, mail := must(spool.Consumer("search")), must(spool.Consumer("mail"))
	wantKind(t, errorOf(spool.Consumer("mail")), oplogspool.ErrLocked)
	must(spool.PutBatch(documents(1, 7)))
	wantKind(t, spool.Advance(1), oplogspool.ErrInvalid)
	wantKind(t, search.Ack(1), oplogspool.ErrInvalid)

	read := must(search.ReadBatch(background, 10))
	check(search.AckBatch([]oplogspool.Record{read[4], read[0], read[1], read[3]}))
	check(search.Rewind())
	wantEqual(t, must(search.ReadBatch(background, 1))[0].Document, document(3))
	check(mail.Ack(must(mail.TryReadBatch(1))[0].Seq))
	check(mail.Close())
	wantKind(t, errorOf(mail.ReadBatch(background, 1)), oplogspool.ErrClosed)
	check(spool.Close())

	spool = reopen(t, spool.Stats().Path, oplogspool.Options{})
	wantEqual(t, must(spool.Consumers()), []oplogspool.ConsumerStats{{Name: "mail", Position: 2, Lag: 5}, {Name: "search", Position: 3, Lag: 4}})
	wantEqual(t, must(spool.RemoveConsumer("mail")), true)
	wantEqual(t, must(spool.RemoveConsumer("mail")), false)
	wantEqual(t, spool.Stats().ReadSeq, 3)
}

func TestASyncedConsumerSeesOnlySyncedRecords(t *testing.T) {
	spool := open(t, oplogspool.Options{SyncInterval: time.Hour})
	consumer := must(spool.SyncedConsumer("careful"))
	check(spool.Put(document(1)))
	wantEqual(t, must(consumer.TryReadBatch(1)), nil)
	check(spool.Sync(background))
	wantEqual(t, len(must(consumer.ReadBatch(background, 1))), 1)
}

func TestAWaitingReadHoldsNothingUp(t *testing.T) {
	consumer := must(open(t, oplogspool.Options{}).Consumer("idle"))
	wait := inParallel(5, func(int) { wantKind(t, errorOf(consumer.ReadBatch(background, 1)), oplogspool.ErrClosed) })
	for round := 0; round < 3; round++ {
		wantKind(t, errorOf(consumer.ReadBatch(briefly(t), 1)), context.DeadlineExceeded)
		wantEqual(t, must(consumer.TryReadBatch(1)), nil)
		check(consumer.Rewind())
	}
	check(consumer.Close())
	wait()
}

func TestGoroutinesShareRecordsWhileTheirReadsTimeOut(t *testing.T) {
	const records = 20_000
	spool := open(t, oplogspool.Options{})
	consumer := must(spool.Consumer("workers"))
	var seen [records + 1]atomic.Int32
	wait := inParallel(8, func(index int) {
		for spool.Stats().ReadSeq <= records {
			ctx, cancel := context.WithTimeout(background, time.Duration(index+1)*40*time.Microsecond)
			batch, err := consumer.ReadBatch(ctx, 7)
			cancel()
			if !errors.Is(err, context.DeadlineExceeded) {
				check(err)
			}
			for _, record := range batch {
				seen[record.Seq].Add(1)
			}
			check(consumer.AckBatch(batch))
		}
	})
	for n := 0; n < records; n++ {
		check(spool.Put(document(n)))
	}
	wait()
	for seq := 1; seq <= records; seq++ {
		wantEqual(t, seen[seq].Load(), 1)
	}
}
