package observe

import (
	"context"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/internal/core/explain"
	"github.com/rafthost/raft-host/internal/operator/console"
	"github.com/rafthost/raft-host/shard"
)

func TestOpenConsolesShareOneWhy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := hosttest.New(t, hosttest.Config{}).Host("a")
		const callsToGather = 2 // one for the records, and one for the clock
		var calls atomic.Int32
		h.Handle(explain.CallName, func(context.Context, shard.HostID, []byte) ([]byte, error) {
			calls.Add(1)
			return nil, nil
		})
		pages := console.Handler(newGatherer(nil, nil, h), func() error { return nil })
		get := func(query string, want int32) {
			t.Helper()
			w := httptest.NewRecorder()
			pages.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/console/why"+query, nil))
			if w.Code != http.StatusOK || calls.Load() != want*callsToGather {
				t.Fatalf("status %d after %d calls, for %d gatherings: %s", w.Code, calls.Load(), want, w.Body)
			}
		}
		for range 10 {
			get("", 1)
			time.Sleep(whyAge / 10)
		}
		get("", 2)
		get("?since=5m", 3) // the command's answer is always fresh
	})
}
