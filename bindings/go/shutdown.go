package oplogspool

// #include <oplog_spool.h>
import "C"

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"
)

const (
	defaultShutdownBudget = 20 * time.Second
	// Without it, a context that has ended would discard events that one sync can store.
	minimumShutdownBudget = time.Second
)

// ShutdownReport says how a shutdown ended.
type ShutdownReport struct {
	// PendingEvents were accepted, and are not written or have an unknown outcome.
	PendingEvents int
	// UnclosedShards are those whose disk had not responded in time. They close when it does.
	UnclosedShards int
	// RunningDeliveries are the calls to the sink that had not returned. The next run delivers their
	// events again.
	RunningDeliveries int
}

// Shutdown is [Ingest.ShutdownWithReport] without the report.
func (in *Ingest) Shutdown(ctx context.Context) error {
	_, err := in.ShutdownWithReport(ctx)
	return err
}

// ShutdownWithReport stops taking events, syncs those that are queued, closes the files and cancels
// the sink's context. It fails with [ErrUnknown] if the report has pending events or unclosed shards.
//
// Its timeout is ctx's deadline, or 20 seconds if there is none, and at least one second. Cancelling
// ctx leaves it one more second. It does not wait for the sink: the next run delivers what is left,
// or call [Ingest.WaitDelivered] first.
func (in *Ingest) ShutdownWithReport(ctx context.Context) (ShutdownReport, error) {
	in.stopMonitor()
	defer flushLog()
	defer in.stopSink()
	budget := defaultShutdownBudget
	if deadline, ok := ctx.Deadline(); ok {
		budget = max(time.Until(deadline), minimumShutdownBudget)
	}

	results := make(chan shutdownResult, 2)
	go func() { results <- in.runShutdown(budget) }()
	// The library cannot cancel a shutdown, but a second one with a smaller budget ends both.
	stop := context.AfterFunc(ctx, func() { results <- in.runShutdown(minimumShutdownBudget) })
	defer stop()
	result := <-results
	if result.err != nil {
		return result.report, errors.Join(result.err, ctx.Err())
	}
	return result.report, nil
}

type shutdownResult struct {
	report ShutdownReport
	err    error
}

func (in *Ingest) runShutdown(budget time.Duration) shutdownResult {
	defer runtime.KeepAlive(in)
	var counts C.OplogShutdownReport
	err := takeError(C.oplog_ingest_shutdown_with_report(in.handle, milliseconds(budget), &counts))
	report := ShutdownReport{int(counts.pending_events), int(counts.unclosed_shards), int(counts.running_deliveries)}
	if report.PendingEvents > 0 || report.UnclosedShards > 0 {
		message := fmt.Sprintf("the shutdown left %d events unconfirmed and %d shards unclosed", report.PendingEvents, report.UnclosedShards)
		err = &Error{kind: ErrUnknown, message: message}
	}
	return shutdownResult{report, err}
}
