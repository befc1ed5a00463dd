package oplogspool_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	oplogspool "oplog-spool/bindings/go"
	"oplog-spool/bindings/go/metrics"
)

// spoolWriter stores each log line as a record.
type spoolWriter struct{ spool *oplogspool.Spool }

func (w spoolWriter) Write(line []byte) (int, error) {
	return len(line), errorOf(w.spool.PutBytes(line))
}

func setLogWriter(t *testing.T, writer io.Writer) {
	oplogspool.SetLogger(slog.New(slog.NewJSONHandler(writer, nil)))
	t.Cleanup(func() { oplogspool.SetLogger(nil) })
}

func TestLogLinesReachALoggerThatWritesToTheSameSpool(t *testing.T) {
	spool := open(t, oplogspool.Options{})
	setLogWriter(t, spoolWriter{spool})
	must(spool.PutBytes([]byte("first")))
	worker, lines := must(spool.Worker("mailer", oplogspool.WorkerOptions{})), make(chan string, 100)
	startWorker(background, worker, func(_ context.Context, record oplogspool.Record) error {
		if worker.Stats().Failures == 0 {
			return errors.New(`a "quoted" cause`)
		}
		lines <- string(record.Payload)
		return nil
	})
	expected := `"level":"WARN","msg":"oplogspool: the handler failed; it will be retried","worker":"mailer","seq":1,` +
		`"attempts":1,"delay":"100ms","error":"a \"quoted\" cause"}`
	waitUntil(t, func() bool { return len(lines) > 0 && strings.Contains(<-lines, expected) })
}

func TestStatsHaveTheLastError(t *testing.T) {
	spool := open(t, oplogspool.Options{MaxBytes: 1 << 20})
	check(spool.Put(document(1)))
	err := spool.Put([]byte("not BSON"))
	stats := spool.Stats()
	wantEqual(t, []any{stats.LastError, stats.Errors, stats.MaxBytes, stats.RecordsWritten},
		[]any{err.Error(), oplogspool.ErrorCounts{Put: 1}, uint64(1 << 20), uint64(1)})
	wantEqual(t, stats.FreeBytes > 0 && stats.UnreadBytes > 0, true)

	outage := errors.New("connection refused")
	ingest := openIngest(t, t.TempDir(), oplogspool.SinkFunc(func(context.Context, []oplogspool.Event) error {
		return outage
	}), oplogspool.IngestOptions{})
	shard := must(ingest.Submit(background, "a", nil)).Shard
	waitUntil(t, func() bool { return errors.Is(ingest.Stats().Shards[shard].Stall, outage) })
	shards := ingest.Stats().Shards
	wantEqual(t, []any{shards[shard].LastError, shards[shard].UndeliveredEvents}, []any{"the sink failed: connection refused", uint64(1)})
	wantEqual(t, shards[0], oplogspool.ShardStats{})
}

func TestStatsUseEveryFigureOfTheCInterface(t *testing.T) {
	source := string(must(os.ReadFile("stats.go"))) + string(must(os.ReadFile("ingest_stats.go")))
	header := must(os.ReadFile(filepath.Join("..", "c", "include", "oplog_spool.h")))
	structs := regexp.MustCompile(`(?s)typedef struct Oplog(Stats|SpoolDetails|ShardStats|WorkerStats) \{.*?\n\}`).FindAll(header, -1)
	wantEqual(t, len(structs), 4)
	for _, declaration := range structs {
		for _, field := range regexp.MustCompile(`(?m)^  \w+ (\w+)`).FindAllSubmatch(declaration, -1) {
			if !strings.Contains(source, "."+string(field[1])) {
				t.Errorf("no Stats field has %s", field[1])
			}
		}
	}
}

func TestHandlerServesEverySeriesAcrossReopens(t *testing.T) {
	registry, spool := oplogspool.NewRegistry(), open(t, oplogspool.Options{})
	check(registry.AddSpool(`out"box`, spool))
	wantEqual(t, registry.AddSpool(`out"box`, open(t, oplogspool.Options{})) != nil, true)
	check(spool.Put(document(1)))
	check(registry.AddIngest(openIngest(t, t.TempDir(), nil, oneShard)))
	dir := t.TempDir()
	for round := 0; round < 2; round++ {
		worker, ingest := must(spool.Worker("mailer", oplogspool.WorkerOptions{})), openIngest(t, dir, nil, oneShard)
		check(registry.AddWorker("outbox", worker))
		check(registry.AddIngest(ingest))

		response := httptest.NewRecorder()
		metrics.NewHandler(registry).ServeHTTP(response, httptest.NewRequest("GET", "/metrics", nil))
		wantEqual(t, response.Header().Get("Content-Type"), "text/plain; version=0.0.4; charset=utf-8")
		for prefix, expectedCount := range map[string]int{
			`spool_depth{name="out\"box"} 1`:                                     1,
			`spool_worker_unfinished_records{consumer="mailer",name="outbox"} 1`: 1,
			"# TYPE ingest_queue_events ":                                        1,
			"ingest_queue_events{":                                               2,
		} {
			wantEqual(t, strings.Count(response.Body.String(), "\n"+prefix), expectedCount)
		}
		must(worker.Shutdown(background))
		check(ingest.Shutdown(background))
	}
}
