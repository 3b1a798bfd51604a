package statedb_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/shard"
)

func TestEventsOfARangeOutlastSplitsMovesAndPowerCuts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
		defer cancel()
		c, nodes := startNodes(t, 1, bank{})
		o := feed.Options{Keys: feed.Range{Start: "d", End: "p"}}
		w, err := nodes["b"].Keys("accounts").Watch(ctx, o)
		check(t, err)
		o.After = w.Cursor()
		rounds := 0
		deposit := func() {
			rounds++
			for _, name := range []string{"ann", "di", "hal", "ned", "zoe"} {
				bound := cluster.BindKeys(accounts, nodes["a"].Cluster)
				if _, err := bound.Write(ctx, name, deposit{name, -100}); !errors.Is(err, errBroke) {
					t.Fatal(err)
				}
				_, err := bound.Write(ctx, name, deposit{name, 1})
				check(t, err)
			}
		}
		expect := func(w feed.Watcher) {
			defer w.Close()
			seen, left := map[string]int{}, 3*rounds
			for e, err := range w.Events(ctx) {
				check(t, err)
				if seen[string(e.Key)]++; string(e.Value) != fmt.Sprint(seen[string(e.Key)]) || len(seen) > 3 {
					t.Fatalf("after %v comes %s = %s", seen, e.Key, e.Value)
				} else if left--; left == 0 {
					break
				}
			}
			if places := w.Cursor().Places; len(places) != 2 {
				t.Fatalf("the watcher follows %v, and two shards have its keys", places)
			}
		}
		var middle shard.ID
		for _, key := range []string{"c", "x", "k"} {
			deposit()
			middle, err = nodes["a"].Keys("accounts").Split(ctx, key)
			check(t, err)
		}
		deposit()
		expect(w)

		c.Add("d")
		c.Add("e")
		check(t, nodes["a"].SetBalance(ctx, false))
		check(t, c.Host("a").Shard(middle).Change(ctx, shard.Change{Voters: c.IDs("d", "e")}))
		deposit()
		for _, name := range c.Names() {
			c.Crash(name)
		}
		for _, name := range c.Names() {
			c.Restart(name)
		}
		deposit()
		w, err = nodes["e"].Keys("accounts").Watch(ctx, o)
		check(t, err)
		expect(w)
	})
}

// The cursor of one shard would have a watch of the key space leave out the other shards, silently.
func TestCursorsOfAShardAndOfItsKeySpaceAreNotMixedUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
		defer cancel()
		c, nodes := startNodes(t, 1, bank{})
		keys := nodes["a"].Keys("accounts")
		id, err := keys.Split(ctx, "m")
		check(t, err)
		one := c.Host("a").Shard(id)
		cursorOf := func(w feed.Watcher, err error) feed.Options {
			t.Helper()
			check(t, err)
			defer w.Close()
			return feed.Options{After: w.Cursor()}
		}
		ofShard, ofSpace := cursorOf(one.Watch(ctx, feed.Options{})), cursorOf(keys.Watch(ctx, feed.Options{}))
		cursorOf(one.Watch(ctx, ofShard))
		cursorOf(keys.Watch(ctx, ofSpace))
		if _, err := keys.Watch(ctx, ofShard); !errors.Is(err, feed.ErrBadCursor) || !strings.Contains(err.Error(), "one shard") {
			t.Errorf("a shard's cursor gives the key space %v", err)
		}
		if _, err := one.Watch(ctx, ofSpace); !errors.Is(err, feed.ErrBadCursor) {
			t.Errorf("the key space's cursor gives a shard %v", err)
		}
	})
}
