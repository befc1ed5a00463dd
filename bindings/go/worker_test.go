package oplogspool_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	oplogspool "oplog-spool/bindings/go"
)

func withTestTimeout(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(background, testTimeout)
	t.Cleanup(cancel)
	return ctx
}

// startWorker returns the channel that gets the result of Run.
func startWorker(ctx context.Context, worker *oplogspool.Worker, handler oplogspool.Handler) <-chan error {
	result := make(chan error, 1)
	go func() { result <- worker.Run(ctx, handler) }()
	return result
}

func listDeadLetters(dir string) (letters []oplogspool.DeadLetter) {
	check(oplogspool.ListDeadLetters(dir, func(letter oplogspool.DeadLetter) bool {
		letters = append(letters, letter)
		return true
	}))
	return letters
}

func TestWorkerSetsRecordsAsideAndTakesThemBack(t *testing.T) {
	spool := open(t, oplogspool.Options{})
	dir := spool.Stats().Path
	worker := must(spool.Worker("mailer", oplogspool.WorkerOptions{MaxAttempts: 3, InitialBackoff: time.Millisecond}))
	var isFixed atomic.Bool
	result := startWorker(background, worker, func(_ context.Context, record oplogspool.Record) error {
		switch payload := string(record.Payload); {
		case isFixed.Load() || payload == "succeed":
			return nil
		case payload == "panic":
			panic("no address")
		case payload == "reject":
			return oplogspool.Permanent(errors.New("no such mailbox"))
		}
		return errors.New("connection refused")
	})
	for _, payload := range []string{"fail", "succeed", "panic", "reject"} {
		must(spool.PutBytes([]byte(payload)))
	}
	check(worker.WaitUntilIdle(withTestTimeout(t)))

	var found [][]any
	for _, letter := range listDeadLetters(dir) {
		found = append(found, []any{letter.Worker, int(letter.Record.Seq), string(letter.Record.Payload), int(letter.Attempts), letter.Reason})
	}
	wantEqual(t, found, [][]any{
		{"mailer", 1, "fail", 3, "connection refused"},
		{"mailer", 3, "panic", 3, "the handler panicked: no address"},
		{"mailer", 4, "reject", 1, "no such mailbox"},
	})
	expected := oplogspool.WorkerStats{Successes: 1, Failures: 7, DeadLetters: 3, LastError: "no such mailbox"}
	wantEqual(t, spool.Stats().Consumers, []oplogspool.ConsumerStats{{Name: "mailer", Position: 5, Worker: &expected}})

	isFixed.Store(true)
	_, err := oplogspool.PurgeDeadLetters(dir, func(oplogspool.DeadLetter) bool { panic("a bug") })
	wantEqual(t, err.Error(), "the function panicked: a bug")
	wantEqual(t, must(oplogspool.PurgeDeadLetters(dir, func(letter oplogspool.DeadLetter) bool { return letter.Seq == 4 })), 1)
	wantEqual(t, must(oplogspool.ResubmitDeadLetters(dir, func(oplogspool.DeadLetter) bool { return true })), 2)
	check(worker.WaitUntilIdle(withTestTimeout(t)))
	wantEqual(t, worker.Stats().Successes, 3)
	wantEqual(t, len(listDeadLetters(dir)), 0)
	check(spool.Close())
	check(<-result)
}

func TestWorkerShutdownCancelsHandlersOnlyAtItsDeadline(t *testing.T) {
	spool := open(t, oplogspool.Options{})
	must(spool.PutBatch(documents(0, 10)))
	worker := must(spool.Worker("mailer", oplogspool.WorkerOptions{Concurrency: 4}))
	wantKind(t, errorOf(spool.Worker("mailer", oplogspool.WorkerOptions{})), oplogspool.ErrLocked)
	ctx, cancel := context.WithCancel(background)
	result := startWorker(ctx, worker, func(ctx context.Context, _ oplogspool.Record) error {
		<-ctx.Done()
		return nil
	})
	waitUntil(t, func() bool { return worker.Stats().RunningHandlers == 4 })
	cancel()
	report, err := worker.Shutdown(briefly(t))
	wantKind(t, err, context.DeadlineExceeded)
	wantEqual(t, report, oplogspool.WorkerReport{RunningHandlers: 4, UnfinishedRecords: 10})
	wantKind(t, <-result, context.Canceled)
	wantEqual(t, must(worker.Shutdown(briefly(t))), oplogspool.WorkerReport{UnfinishedRecords: 6})
	wantKind(t, worker.WaitUntilIdle(withTestTimeout(t)), oplogspool.ErrClosed)
	must(spool.Worker("mailer", oplogspool.WorkerOptions{}))
}

func TestIngestDeadLetterHasItsEvent(t *testing.T) {
	dir := t.TempDir()
	ingest := openIngest(t, dir, oplogspool.SinkFunc(func(_ context.Context, events []oplogspool.Event) error {
		return oplogspool.Reject(events[0], errors.New("rejected"))
	}), oplogspool.IngestOptions{})
	receipt := must(ingest.Submit(background, "a", []byte("body")))
	check(ingest.WaitDelivered(withTestTimeout(t)))
	letter := listDeadLetters(dir)[0]
	wantEqual(t, []any{letter.Shard, letter.Event.Seq, letter.Event.Tenant, string(letter.Event.Body), letter.Reason},
		[]any{receipt.Shard, receipt.Seq, "a", "body", "rejected"})
}
