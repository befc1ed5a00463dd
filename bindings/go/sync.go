package oplogspool

// #include <oplog_spool.h>
import "C"

import (
	"context"
	"sync"
)

// syncRounds lets all who ask for a sync while one is running wait for a single further call.
type syncRounds struct {
	running sync.Mutex

	mutex sync.Mutex
	next  *syncRound
}

type syncRound struct {
	done chan struct{}
	err  error
}

// Sync waits until every put, advance and acknowledgement so far will survive a power loss.
func (s *Spool) Sync(ctx context.Context) error {
	s.syncs.mutex.Lock()
	round := s.syncs.next
	if round == nil {
		round = &syncRound{done: make(chan struct{})}
		s.syncs.next = round
		go s.runSync(round)
	}
	s.syncs.mutex.Unlock()

	select {
	case <-round.done:
		return round.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *Spool) runSync(round *syncRound) {
	round.err = s.callLocked(&s.syncs.running, func() *C.OplogError {
		s.syncs.mutex.Lock()
		s.syncs.next = nil
		s.syncs.mutex.Unlock()
		return C.oplog_spool_sync(s.handle)
	})
	close(round.done)
}

// WaitSynced waits until record seq will survive a power loss. All who wait share a sync.
func (s *Spool) WaitSynced(ctx context.Context, seq uint64) error {
	var future *C.OplogFuture
	err := s.call(func() *C.OplogError { return C.oplog_spool_synced(s.handle, C.uint64_t(seq), &future) })
	if err == nil {
		_, err = s.gate.await(ctx, future, nil)
	}
	return err
}
