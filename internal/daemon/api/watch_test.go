package api

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/kv/ops"
)

// A laggingWatch falls behind at some time, and then needs a while to read an event from its shard.
type laggingWatch struct {
	behindAt time.Time
	read     time.Duration
}

func (w laggingWatch) Behind() bool { return !time.Now().Before(w.behindAt) }

func (w laggingWatch) Next(ctx context.Context, _ []ops.Event) (ops.Changes, error) {
	select {
	case <-time.After(max(time.Until(w.behindAt), 0) + w.read):
		return ops.Changes{Events: make([]ops.Event, 1)}, nil
	case <-ctx.Done():
		return ops.Changes{}, ctx.Err()
	}
}

func TestAKeepAliveDoesNotEndAWatchThatIsReadingHistory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := laggingWatch{behindAt: time.Now().Add(2*keepAliveInterval - time.Second), read: 2 * time.Second}
		for call, want := range []int{0, 0, 1} { // while it is idle, while it reads, and the event
			if changes, err := nextChanges(t.Context(), w); err != nil || len(changes.Events) != want {
				t.Fatalf("call %d gives %d events and %v", call, len(changes.Events), err)
			}
		}
		w.read = time.Hour
		if _, err := nextChanges(t.Context(), w); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("a read that never ends gives %v", err)
		}
	})
}
