package statedb_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/statedb"
)

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

func TestAShardThatIsClosedWhileItSleepsKeepsItsDataItsResultsAndItsEvents(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
		defer cancel()
		var opened atomic.Int32
		c := hosttest.New(t, hosttest.Config{Open: func(config host.Config) (*host.Host, io.Closer, error) {
			config.Logger = slog.New(slog.DiscardHandler)
			db, err := statedb.Open(filepath.Join(config.Dir, "state"), statedb.Config{Logger: config.Logger})
			if err != nil {
				return nil, nil, err
			}
			kind := statedb.NewKind(db, "bank", bank{})
			config.Machines = map[string]shard.Factory{"bank": func(info shard.Info) (shard.StateMachine, error) {
				opened.Add(1)
				return kind.Open(info)
			}}
			h, err := host.Open(config)
			if err != nil {
				return nil, nil, errors.Join(err, db.Close())
			}
			return h, closerFunc(func() error { return errors.Join(h.Close(), db.Close()) }), nil
		}})
		check(t, c.Host("a").Create(ctx, host.Spec{ID: 1, Kind: "bank"}))
		s := host.Bind(unbound, c.Host("b").Shard(1))
		head, err := c.Host("b").Shard(1).FeedHead(ctx)
		check(t, err)
		once := func() (int, error) {
			return s.SubmitOnce(ctx, shard.RequestID{Client: 7, Seq: 1, Floor: 1}, deposit{"ann", 5}).Wait()
		}
		_, err = once()
		check(t, err)

		for _, step := range []struct {
			name string
			do   func() (int, error)
			want int
		}{
			{"a write", func() (int, error) { return s.Write(ctx, deposit{"ann", 2}) }, 7},
			{"a repeated write", once, 5},
			{"a read", func() (int, error) { return s.Read(ctx, statedb.Prefix("ann")) }, 7},
			{"a long read", func() (int, error) { return s.Read(ctx, statedb.Range{}) }, 7},
			{"a stale read", func() (int, error) { return s.ReadStale(ctx, statedb.Prefix("ann")) }, 7},
		} {
			time.Sleep(15 * time.Second)
			before := opened.Load()
			if got, err := step.do(); got != step.want || err != nil || opened.Load() == before {
				t.Errorf("%s gives %d, %v, and opens %d state machines; want %d", step.name, got, err, opened.Load()-before, step.want)
			}
		}

		var o feed.Options
		o.After = o.NewCursor(c.Host("c").ClusterID())
		o.After.Set(head.Place)
		w, err := c.Host("c").Watch(ctx, o)
		check(t, err)
		defer w.Close()
		time.Sleep(15 * time.Second)
		_, err = s.Write(ctx, deposit{"ann", 1})
		check(t, err)
		var balances []string
		for e, err := range w.Events(ctx) {
			check(t, err)
			if balances = append(balances, string(e.Value)); len(balances) == 3 {
				break
			}
		}
		if fmt.Sprint(balances) != "[5 7 8]" {
			t.Errorf("the watcher sees the balances %v", balances)
		}
	})
}
