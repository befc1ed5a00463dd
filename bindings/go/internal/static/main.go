// Command static uses each part of the library once. CI links it statically and runs it in an empty root,
// where there is no /dev, /proc or /tmp.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"

	oplogspool "oplog-spool/bindings/go"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	ctx, spool := context.Background(), must(oplogspool.Open("outbox"))
	must(spool.PutBytes([]byte("hello")))
	worker := must(spool.Worker("mailer", oplogspool.WorkerOptions{MaxAttempts: 1}))
	go worker.Run(ctx, func(context.Context, oplogspool.Record) error { return errors.New("rejected") })
	must(0, worker.WaitUntilIdle(ctx))
	letterCount := must(oplogspool.PurgeDeadLetters("outbox", func(oplogspool.DeadLetter) bool { return true }))

	ingest := must(oplogspool.OpenIngest("events", nil, oplogspool.IngestOptions{}))
	receipt := must(ingest.Submit(ctx, "acme", []byte("hello")))
	must(0, errors.Join(ingest.Shutdown(ctx), spool.Close()))
	fmt.Printf("purged %d, stored event %d\n", letterCount, receipt.Seq)
}
