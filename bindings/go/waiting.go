package oplogspool

import (
	"context"
	"time"
)

const pollInterval = 2 * time.Millisecond

// pollUntil repeats check until it returns true or fails. Blocking in the library would take a thread.
func pollUntil(ctx context.Context, check func() (bool, error)) error {
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for {
		if isDone, err := check(); isDone || err != nil {
			return err
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func isClosed(channel <-chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}
