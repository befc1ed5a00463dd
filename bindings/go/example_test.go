package oplogspool_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	oplogspool "oplog-spool/bindings/go"
)

func scratchDir() string {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	return dir
}

func ExampleSpool() {
	spool, err := oplogspool.Open(scratchDir())
	if err != nil {
		log.Fatal(err)
	}
	defer spool.Delete()

	emptyDocument := []byte{5, 0, 0, 0, 0}
	if err := spool.Put(emptyDocument); err != nil {
		log.Fatal(err)
	}
	fmt.Println(errors.Is(spool.Put([]byte("not BSON")), oplogspool.ErrInvalid))

	documents, err := spool.ReadBatch(100)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(documents)
	// Advance only once the work is done, so that a crash cannot lose it.
	if err := spool.Advance(len(documents)); err != nil {
		log.Fatal(err)
	}
	// Output:
	// true
	// [[5 0 0 0 0]]
}

func ExampleConsumer() {
	spool, err := oplogspool.Open(scratchDir())
	if err != nil {
		log.Fatal(err)
	}
	defer spool.Delete()
	search, err := spool.Consumer("search")
	if err != nil {
		log.Fatal(err)
	}
	if _, err := spool.PutBytesBatch([][]byte{[]byte("one"), []byte("two")}); err != nil {
		log.Fatal(err)
	}

	records, err := search.ReadBatch(context.Background(), 100)
	if err != nil {
		log.Fatal(err)
	}
	for _, record := range records {
		fmt.Printf("%d: %s\n", record.Seq, record.Payload)
	}
	if err := search.AckBatch(records); err != nil {
		log.Fatal(err)
	}
	// Output:
	// 1: one
	// 2: two
}

func ExampleIngest() {
	ctx, dir := context.Background(), scratchDir()
	defer os.RemoveAll(dir)
	sink := oplogspool.SinkFunc(func(_ context.Context, events []oplogspool.Event) error {
		for _, event := range events {
			if len(event.Body) == 0 {
				return oplogspool.Reject(event, errors.New("it is empty"))
			}
			fmt.Printf("%s: %s\n", event.Tenant, event.Body)
		}
		return nil
	})
	ingest, err := oplogspool.OpenIngest(dir, sink, oplogspool.IngestOptions{})
	if err != nil {
		log.Fatal(err)
	}
	for _, body := range []string{"signed in", "", "signed out"} {
		if _, err := ingest.Submit(ctx, "acme", []byte(body)); err != nil {
			log.Fatal(err)
		}
	}
	if err := errors.Join(ingest.WaitDelivered(ctx), ingest.Shutdown(ctx)); err != nil {
		log.Fatal(err)
	}
	fmt.Println("dead letters:", ingest.Stats().DeadLetters)
	// Output:
	// acme: signed in
	// acme: signed out
	// dead letters: 1
}
