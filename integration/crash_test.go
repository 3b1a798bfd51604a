package integration

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// fates records how each put ended.
type fates struct {
	mu    sync.Mutex
	byKey map[string]error
	acked atomic.Int64
}

func valueOf(key string) string { return strings.Repeat(key, 20) }

func (f *fates) write(ctx context.Context, kv *client.Client, prefix string) {
	for i := 0; ctx.Err() == nil; i++ {
		key := fmt.Sprint(prefix, i)
		_, err := kv.Put(ctx, []byte(key), []byte(valueOf(key)))
		if err == nil {
			f.acked.Add(1)
		}
		f.mu.Lock()
		f.byKey[key] = err
		f.mu.Unlock()
	}
}

func TestKillingAllHostsUnderLoadLosesNoAcknowledgedWrite(t *testing.T) {
	t.Parallel()
	harness.EachTransport(t, func(t *testing.T, transport string) {
		c := harness.New(t, transport)
		c.Found("a", "b", "c")
		kv := c.Client()
		// The counters' writers keep retrying across each restart. The puts are
		// given up, so that no retry can make good a lost one.
		load := harness.StartCounters(t, kv, 32, 4)
		puts := &fates{byKey: map[string]error{}}
		for round := range int64(2) {
			ctx, giveUp := context.WithCancel(t.Context())
			var writers sync.WaitGroup
			for w := range 32 {
				writers.Go(func() { puts.write(ctx, kv, fmt.Sprintf("put/%d/%d/", round, w)) })
			}
			want := puts.acked.Load() + 2000
			load.AwaitProgress(2)
			harness.Eventually(t, func() error {
				if acked := puts.acked.Load(); acked < want {
					return fmt.Errorf("%d of %d puts are acknowledged", acked, want)
				}
				return nil
			})
			for _, h := range c.Hosts {
				h.Signal(syscall.SIGKILL)
			}
			for _, h := range c.Hosts {
				h.Wait()
			}
			giveUp()
			writers.Wait()
			c.Start(c.Hosts...)
		}
		load.AwaitProgress(2)
		load.Stop()
		load.Check(t.Context(), kv)

		stored := map[string]string{}
		for entry, err := range kv.Entries(t.Context(), ops.Scan{Prefix: []byte("put/"), Limit: ops.MaxPageEntries}) {
			if err != nil {
				t.Fatal(err)
			}
			stored[string(entry.Key)] = string(entry.Value)
		}
		for key, err := range puts.byKey {
			value, found := stored[key]
			switch {
			case (err == nil || found) && value != valueOf(key):
				t.Errorf("%s ended with %v, and now holds %q", key, err, value)
			case err != nil && found && !errors.Is(err, shard.ErrOutcomeUnknown):
				t.Errorf("%s is stored, though its error denied that: %v", key, err)
			}
		}
		c.Must("verify")
	})
}

func TestSIGTERMHandsLeadershipOver(t *testing.T) {
	t.Parallel()
	// No election can time out during the test, so every new leader was handed its place.
	c := harness.New(t, "quic", "--election-timeout", "10m")
	c.Found("a", "b", "c")
	kv := c.Client()
	load := harness.StartCounters(t, kv, 64, 4)
	load.AwaitProgress(1)
	leader := c.Shards()[0].Leader
	c.Host(leader).Stop()
	load.AwaitProgress(2)
	load.Stop()
	load.Check(t.Context(), kv)
}
