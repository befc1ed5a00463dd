// Command bench times the Go interface beside what a Go program would do without it, and beside
// Rust. Its argument is the path of the put_rate example of bindings/c.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	oplogspool "oplog-spool/bindings/go"
)

const (
	rounds     = 7
	puts       = 2_000_000
	goroutines = 300
)

// record is a BSON document of 256 bytes.
var record = slices.Clip(append([]byte{0, 1, 0, 0, 5, 'b', 0, 243, 0, 0, 0, 0}, make([]byte, 244)...))

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// timeEach runs work each times in each of the workers, and returns nanoseconds for a call.
func timeEach(workers, each int, work func(worker int)) float64 {
	var group sync.WaitGroup
	start := time.Now()
	for worker := 0; worker < workers; worker++ {
		group.Add(1)
		go func(worker int) {
			defer group.Done()
			for n := 0; n < each; n++ {
				work(worker)
			}
		}(worker)
	}
	group.Wait()
	return float64(time.Since(start)) / float64(workers*each)
}

func put(dir string) float64 {
	spool := must(oplogspool.Open(dir))
	defer spool.Delete()
	return timeEach(1, puts, func(int) { check(spool.Put(record)) })
}

func readAndAdvance(dir string) float64 {
	spool := must(oplogspool.Open(dir))
	defer spool.Delete()
	timeEach(1, puts, func(int) { check(spool.Put(record)) })
	check(spool.Sync(context.Background()))
	return timeEach(1, puts/1000, func(int) { check(spool.Advance(len(must(spool.ReadBatch(1000))))) }) / 1000
}

// consume times work on a backlog, and returns nanoseconds for a record.
func consume(work func(spool *oplogspool.Spool)) func(dir string) float64 {
	return func(dir string) float64 {
		spool := must(oplogspool.Open(dir))
		defer spool.Delete()
		timeEach(1, puts, func(int) { check(spool.Put(record)) })
		check(spool.Sync(context.Background()))
		return timeEach(1, 1, func(int) { work(spool) }) / puts
	}
}

func acknowledgeEach(spool *oplogspool.Spool) {
	consumer := must(spool.Consumer("bench"))
	for must(spool.Depth()) > 0 {
		for _, record := range must(consumer.TryReadBatch(1000)) {
			check(consumer.Ack(record.Seq))
		}
	}
}

func runWorker(spool *oplogspool.Spool) {
	ctx, worker := context.Background(), must(spool.Worker("bench", oplogspool.WorkerOptions{}))
	go func() { check(worker.Run(ctx, func(context.Context, oplogspool.Record) error { return nil })) }()
	check(worker.WaitUntilIdle(ctx))
	must(worker.Shutdown(ctx))
}

func fileWrite(dir string) float64 {
	file := must(os.Create(dir + "/file"))
	defer file.Close()
	return timeEach(1, puts, func(int) { must(file.Write(record)) })
}

func rustPut(string) float64 {
	output := must(exec.Command(os.Args[1], strconv.Itoa(puts)).Output())
	return must(strconv.ParseFloat(strings.TrimSpace(string(output)), 64))
}

func submit(dir string) float64 {
	discard := oplogspool.SinkFunc(func(context.Context, []oplogspool.Event) error { return nil })
	ingest := must(oplogspool.OpenIngest(dir, discard, oplogspool.IngestOptions{}))
	defer ingest.Shutdown(context.Background())
	var tenants [goroutines]string
	for worker := range tenants {
		tenants[worker] = fmt.Sprint("tenant ", worker)
	}
	return timeEach(goroutines, 1000, func(worker int) { must(ingest.Submit(context.Background(), tenants[worker], record)) })
}

func lockWriteAndSync(dir string) float64 {
	file := must(os.Create(dir + "/file"))
	defer file.Close()
	var mutex sync.Mutex
	return timeEach(goroutines, 30, func(int) {
		mutex.Lock()
		defer mutex.Unlock()
		must(file.Write(record))
		check(file.Sync())
	})
}

func inScratchDir(measure func(dir string) float64) float64 {
	dir := must(os.MkdirTemp("", "bench"))
	defer os.RemoveAll(dir)
	touchMemory(dir + "/scratch")
	return measure(dir)
}

// touchMemory writes and deletes a gigabyte. On a virtual machine the first touch of a page can be
// ten times slower, and whichever contender came first would pay for it.
func touchMemory(path string) {
	file, block := must(os.Create(path)), make([]byte, 1<<20)
	for megabytes := 0; megabytes < 1024; megabytes++ {
		must(file.Write(block))
	}
	check(file.Close())
	check(os.Remove(path))
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: bench PUT_RATE")
	}
	var names []string
	figures := map[string][]float64{}
	note := func(name string, figure float64) float64 {
		if figures[name] == nil {
			names = append(names, name)
		}
		figures[name] = append(figures[name], figure)
		return figure
	}
	for round := 0; round < rounds; round++ {
		ours := note("Put, ns", inScratchDir(put))
		note("  speed over File.Write", note("File.Write, ns", inScratchDir(fileWrite))/ours)
		note("  time over Rust's", ours/note("Rust's put, ns", inScratchDir(rustPut)))
		note("ReadBatch and Advance, ns a record", inScratchDir(readAndAdvance))
		ours = note("Worker, ns a record", inScratchDir(consume(runWorker)))
		note("  speed over Ack", note("Ack of each record, ns", inScratchDir(consume(acknowledgeEach)))/ours)
		ours = note("Submit, ns", inScratchDir(submit))
		note("  speed over that", note("mutex, write and fsync, ns", inScratchDir(lockWriteAndSync))/ours)
	}
	for _, name := range names {
		all := figures[name]
		slices.Sort(all)
		fmt.Printf("%-36s %10.2f (%.2f to %.2f)\n", name, all[rounds/2], all[0], all[rounds-1])
	}
}
