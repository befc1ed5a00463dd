package oplogspool

// #include <oplog_spool.h>
import "C"

import (
	"context"
	"errors"
	"sync"
)

// wakeups passes the library's news of futures on to the goroutines that await them. It takes the
// one thread that all waiting in the process needs.
type wakeups struct {
	waiter *C.OplogWaiter

	mutex     sync.Mutex
	lastToken C.uint64_t
	awaited   map[C.uint64_t]chan struct{}
}

var sharedWakeups = sync.OnceValue(func() *wakeups {
	w := &wakeups{waiter: C.oplog_waiter_new(), awaited: map[C.uint64_t]chan struct{}{}}
	go w.run()
	return w
})

func (w *wakeups) run() {
	var tokens [512]C.uint64_t
	var count C.size_t
	for {
		if err := takeError(C.oplog_waiter_wait(w.waiter, -1, &tokens[0], C.size_t(len(tokens)), &count)); err != nil {
			panic(err)
		}
		w.mutex.Lock()
		for _, token := range tokens[:count] {
			select {
			case w.awaited[token] <- struct{}{}:
			default:
			}
		}
		w.mutex.Unlock()
	}
}

func (w *wakeups) add() (C.uint64_t, <-chan struct{}) {
	woken := make(chan struct{}, 1)
	w.mutex.Lock()
	defer w.mutex.Unlock()
	w.lastToken++
	w.awaited[w.lastToken] = woken
	return w.lastToken, woken
}

func (w *wakeups) remove(token C.uint64_t) {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	delete(w.awaited, token)
}

var errInterrupted = errors.New("interrupted")

// await runs a future until it ends, ctx ends or interrupt receives, and frees it.
func (g gate) await(ctx context.Context, future *C.OplogFuture, interrupt <-chan struct{}) (C.OplogOutcome, error) {
	wakeups := sharedWakeups()
	token, woken := wakeups.add()
	defer wakeups.remove(token)

	var outcome C.OplogOutcome
	var err error
	for {
		g.enter()
		if err == nil {
			err = takeError(C.oplog_future_poll(future, wakeups.waiter, token, &outcome))
		}
		if err != nil || outcome.is_ready {
			C.oplog_future_free(future)
			g.leave()
			return outcome, err
		}
		g.leave()

		select {
		case <-woken:
		case <-ctx.Done():
			err = ctx.Err()
		case <-interrupt:
			err = errInterrupted
		}
	}
}
