package statedb_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/statedb"
)

// A bankFleet is three hosts whose accounts take part in transactions, and start as two shards that meet at "m".
type bankFleet struct {
	*hosttest.Cluster
	t     *testing.T
	ctx   context.Context
	nodes map[string]node
	// listed is whether a host that starts has the key space in its configuration.
	listed bool
}

func withBank(t *testing.T, listed bool, test func(*bankFleet)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
		defer cancel()
		f := &bankFleet{t: t, ctx: ctx, nodes: map[string]node{}, listed: listed}
		f.Cluster = hosttest.New(t, hosttest.Config{Open: f.open})
		for _, n := range f.nodes {
			check(t, n.Ready(ctx))
		}
		test(f)
	})
}

func (f *bankFleet) open(config host.Config) (*host.Host, io.Closer, error) {
	config.Logger = slog.New(slog.DiscardHandler)
	db, err := statedb.Open(filepath.Join(config.Dir, "state"), statedb.Config{Logger: config.Logger})
	if err != nil {
		return nil, nil, err
	}
	config.Machines = map[string]shard.Factory{"bank": statedb.NewKind(db, "bank", bank{}).Open}
	cfg := cluster.Config{Host: config}
	if f.listed {
		cfg.Spaces = []cluster.Space{{
			Kind: "accounts", Machine: statedb.NewRangeKind(db, "accounts", bank{}).Open, Splits: []string{"m"}, Transactions: db.Transactions("accounts"),
		}}
	}
	c, err := cluster.Open(cfg)
	if err != nil {
		return nil, nil, errors.Join(err, db.Close())
	}
	f.nodes[config.Name] = node{c, db}
	return c.Host(), f.nodes[config.Name], nil
}

func (f *bankFleet) accounts() cluster.TypedKeys[deposit, int, statedb.Range, int] {
	return cluster.BindKeys(accounts, f.nodes["a"].Cluster)
}

func (f *bankFleet) restartAll() {
	for _, step := range []func(string){func(name string) { f.Crash(name) }, func(name string) { f.Restart(name) }} {
		for _, name := range []string{"a", "b", "c"} {
			step(name)
		}
	}
}

// abandon is a caller that deposits 1 in each account, and dies once the first few have voted.
func (f *bankFleet) abandon(voters int, names ...string) {
	f.t.Helper()
	now := uint64(time.Now().UnixMicro())
	attempt := txnfmt.Attempt{ID: txnfmt.ID{Born: now, Nonce: uint64(names[0][0])}, Time: now}
	for i, name := range names[:voters] {
		command, err := accounts.EncodeCommand(deposit{name, 1})
		check(f.t, err)
		q := txnfmt.Request{Op: txnfmt.Prepare, Attempt: attempt, First: name, Last: name, Proposal: &txnfmt.Proposal{
			Parts: []txnfmt.Part{{Index: i, Key: name, Command: command}}, Total: len(names), Home: names[0], ResultBytes: 1 << 10,
		}}
		if i == 0 {
			q.Proposal.Keys = names
		}
		result, err := f.nodes["a"].Keys("accounts").Write(f.ctx, name, q.Append(txnfmt.Begin(0)))
		check(f.t, err)
		if in := txnfmt.NewReader(result); in.Reply().Status != txnfmt.OK {
			f.t.Fatalf("the shard of %s has not voted yes", name)
		}
	}
}

func (f *bankFleet) expect(want int, names ...string) {
	f.t.Helper()
	for _, name := range names {
		if got, err := f.accounts().Read(f.ctx, name, statedb.Prefix(name)); got != want || err != nil {
			f.t.Fatalf("%s has %d, want %d: %v", name, got, want, err)
		}
	}
}

func TestEveryKindOfRequestMeetsALock(t *testing.T) {
	withBank(t, true, func(f *bankFleet) {
		f.abandon(2, "ann", "zoe")
		s := host.Bind(accounts, f.Host("a").Shard(f.nodes["a"].Keys("accounts").Map().Find("zoe").Shard))
		_, write := s.Write(f.ctx, deposit{"zoe", 1})
		_, short := s.Read(f.ctx, statedb.Prefix("zoe"))
		_, long := s.Read(f.ctx, statedb.Range{Start: "m"})
		for what, err := range map[string]error{"a write": write, "a read": short, "a long read": long} {
			if !errors.Is(err, multishard.ErrLocked) {
				f.t.Errorf("%s gives %v", what, err)
			}
		}
		if balance, err := f.accounts().Write(f.ctx, "zoe", deposit{"zoe", 1}); balance != 2 || err != nil {
			f.t.Errorf("a write that waits gives %d, %v", balance, err)
		}
	})
}

func TestARejectedAtomicWriteHasNoEffect(t *testing.T) {
	withBank(t, true, func(f *bankFleet) {
		for want, second := range map[error]deposit{errBroke: {"zoe", -1}, statedb.ErrOtherKey: {"yan", 1}} {
			if _, err := f.accounts().WriteAtomic(f.ctx, map[string]deposit{"ann": {"ann", 1}, "zoe": second}); !errors.Is(err, want) {
				f.t.Errorf("the error is %v, want %v", err, want)
			}
		}
		f.expect(0, "ann", "yan", "zoe")
	})
}

func TestVotesOutlastASplitAndAPowerCut(t *testing.T) {
	withBank(t, true, func(f *bankFleet) {
		f.abandon(2, "ann", "zoe")
		f.abandon(1, "yan", "bob")
		_, err := f.nodes["a"].Keys("accounts").Split(f.ctx, "x")
		check(f.t, err)
		f.restartAll()
		f.expect(1, "ann", "zoe")
		f.expect(0, "yan", "bob")
	})
}

func TestAHoldThatASplitHasEndedBeginsAgain(t *testing.T) {
	withBank(t, true, func(f *bankFleet) {
		keys, reads := f.nodes["a"].Keys("accounts"), 0
		check(f.t, keys.Hold(f.ctx, []multishard.Lock{{Key: "ann"}, {Key: "zoe"}}, func(ctx context.Context) (err error) {
			if reads++; reads == 1 {
				_, err = keys.Split(ctx, "x")
			}
			return err
		}))
		if reads != 2 {
			f.t.Errorf("the keys were read %d times", reads)
		}
	})
}

// A slowReader takes several election timeouts over each few bytes, once it is on its second pass.
type slowReader struct {
	*bytes.Reader
	passes int
}

func (r *slowReader) Seek(offset int64, whence int) (int64, error) {
	r.passes++
	return r.Reader.Seek(offset, whence)
}

func (r *slowReader) Read(p []byte) (int, error) {
	if r.passes == 2 {
		time.Sleep(3 * time.Second)
	}
	return r.Reader.Read(p[:min(len(p), 128)])
}

// The first shard's votes become overdue while the second is still being read.
func TestASlowRestoreFinishesTheTransactionsInItsBackup(t *testing.T) {
	var backup bytes.Buffer
	withBank(t, true, func(f *bankFleet) {
		f.abandon(2, "ann", "zoe")
		f.abandon(1, "bob", "yan")
		check(f.t, f.nodes["b"].Backup(f.ctx, &backup))
	})
	for name, founded := range map[string]bool{"in place of an empty key space": true, "where the key space was never added": false} {
		t.Run(name, func(t *testing.T) {
			withBank(t, founded, func(f *bankFleet) {
				f.listed = true
				f.restartAll()
				check(f.t, f.nodes["a"].Restore(f.ctx, &slowReader{Reader: bytes.NewReader(backup.Bytes())}))
				f.expect(1, "ann", "zoe")
				f.expect(0, "bob", "yan")
			})
		})
	}
}
