package integration

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/ops"
)

// addToAll is a transaction that adds to enough keys to reach every shard.
func addToAll(n int64) (txn ops.Txn) {
	for i := range 20 {
		txn.Ops = append(txn.Ops, ops.Op{Kind: ops.Increment, Key: fmt.Append(nil, "account-", i), N: n})
	}
	return txn
}

func TestATransactionInDoubtIsShownAndThenSettled(t *testing.T) {
	t.Parallel()
	for name, mend := range map[string]func(*testing.T, *harness.Cluster){
		"force": func(t *testing.T, c *harness.Cluster) {
			c.Must("shard", "force", "2", "--accept-data-loss")
		},
		"recover": func(t *testing.T, c *harness.Cluster) {
			c.Host("b").Kill()
			c.Host("a").Kill()
			wantWords(t, c.Run("recover", "--dir", c.Host("a").Dir, "--accept-data-loss"), 0, "in doubt", "account-")
			c.Start(c.Host("a"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := harness.New(t, "quic", "--shards", "2", "--election-timeout", "300ms")
			c.Found("a", "b", "c")
			c.Must("shard", "move", "2", "--to", "a,c")
			c.Must("shard", "lead", "2", "--to", "a")
			kv := c.Client()
			for _, n := range []int64{1, 0} { // the second waits for the first one's locks
				if _, err := kv.Do(t.Context(), addToAll(n)); err != nil {
					t.Fatal(err)
				}
			}
			c.Must("verify")

			// Shard 1 votes for this, and shard 2's leader cannot commit its vote.
			c.Host("c").Kill()
			ctx, giveUp := context.WithCancel(t.Context())
			defer giveUp()
			outcome := make(chan error, 1)
			go func() {
				_, err := kv.Do(ctx, addToAll(100))
				outcome <- err
			}()
			shown := func() error {
				if r := c.Run("status", "--timeout", "2s"); !strings.Contains(r.Stdout, "account-") {
					return fmt.Errorf("no key is shown as blocked: %v", r)
				}
				return nil
			}
			// The caller stays until the vote is seen, since shard 1 may first need an election.
			harness.Eventually(t, shown)
			if giveUp(); <-outcome == nil {
				t.Fatal("a transaction succeeded without a quorum")
			}
			harness.Eventually(t, shown)
			var blocked string
			for _, o := range addToAll(0).Ops {
				if ops.Slot(o.Key) < ops.Slots/2 {
					blocked = string(o.Key)
				}
			}
			harness.Eventually(t, func() error { // a stall can use up the time before the read reaches the lock
				if r := c.Run("trace", "get", blocked, "--timeout", "500ms", "--wait", "100ms"); !regexp.MustCompile(`(?m)^\W*lock\b`).MatchString(r.Stdout) {
					return fmt.Errorf("the trace of a blocked read shows no wait for a lock: %v", r)
				}
				return nil
			})

			mend(t, c)
			all := c.Must("export", "--instant")
			if strings.Count(all, `"value":"1"`) != 20 && strings.Count(all, `"value":"101"`) != 20 {
				t.Errorf("the accounts differ: %s", all)
			}
		})
	}
}

func TestUpdatesOfTheSameKeysLoseNoWrite(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "quic", "--shards", "4")
	c.Found("a")
	kv, keys := c.Client(), [][]byte{[]byte("a"), []byte("b"), []byte("c")}
	var g errgroup.Group
	for range 16 {
		g.Go(func() error {
			_, err := kv.Update(t.Context(), keys, func(entries []ops.Entry) (puts []ops.Op, _ error) {
				for _, e := range entries {
					if len(e.Value) != len(entries[0].Value) {
						return nil, fmt.Errorf("a read is not of one instant: %v", entries)
					}
					puts = append(puts, ops.Op{Kind: ops.Put, Key: e.Key, Value: []byte(string(e.Value) + "x")})
				}
				return puts, nil
			})
			return err
		})
	}
	if err := g.Wait(); err != nil {
		t.Fatal(err)
	}
	for _, key := range keys {
		wantWords(t, c.Run("get", string(key)), 0, strings.Repeat("x", 16))
	}
}
