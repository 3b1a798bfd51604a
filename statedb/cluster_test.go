package statedb_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/shard/shardtest"
	"github.com/rafthost/raft-host/statedb"
	"github.com/rafthost/raft-host/statedb/statedbtest"
)

const errBroke = shard.Rejection("the balance would be negative")

var (
	balances = statedb.NewTable[int]("balances")
	history  = statedb.NewTable[deposit]("history")
)

type deposit struct {
	Account string
	Amount  int
}

// bank writes first and checks afterwards. A query sums the balances of a range.
type bank struct {
	// inQuery, if set, is called by each long query before it reads.
	inQuery func()
}

func (bank) Apply(tx *statedb.Tx, d deposit, _ shard.Stamp) (balance int, err error) {
	entries := statedb.Prefix(statedb.Key(d.Account, ""))
	count := 0
	for range history.Scan(tx, entries) {
		count++
	}
	history.Set(tx, statedb.Key(d.Account, fmt.Sprint(count)), d)
	for _, entry := range history.ScanBackward(tx, entries) {
		balance += entry.Amount
	}
	tx.Emit(d.Account, fmt.Append(nil, balance))
	if balances.Set(tx, d.Account, balance); balance < 0 {
		return 0, errBroke
	}
	return balance, nil
}

func (b bank) Query(view *statedb.View, accounts statedb.Range) (sum int, err error) {
	if b.inQuery != nil && b.IsLong(accounts) {
		b.inQuery()
	}
	for _, balance := range balances.Scan(view, accounts) {
		sum += balance
	}
	return sum, nil
}

func (bank) IsLong(accounts statedb.Range) bool { return accounts.End == "" }

type bankKind = shard.Kind[deposit, int, statedb.Range, int]

var unbound = statedb.NewKind(nil, "bank", bank{})

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestBothKindsKeepTheContract(t *testing.T) {
	for _, newKind := range []func(*statedb.DB, string, statedb.Logic[deposit, int, statedb.Range, int]) bankKind{
		statedb.NewKind[deposit, int, statedb.Range, int], statedb.NewRangeKind[deposit, int, statedb.Range, int],
	} {
		open := func(db *statedb.DB) (shard.StateMachine, error) {
			m, err := newKind(db, "bank", bank{}).Open(shard.Info{ID: 1, Kind: "bank"})
			if _, ok := m.(shard.Viewer); !ok {
				t.Error("the machine has no views")
			}
			return m, err
		}
		check(t, statedbtest.Check(open, shardtest.Config{
			Command: func(r *rand.Rand) ([]byte, error) {
				return unbound.EncodeCommand(deposit{fmt.Sprint(r.IntN(5)), r.IntN(9) - 5})
			},
			Query: func(r *rand.Rand) ([]byte, error) {
				return unbound.EncodeQuery(statedb.Range{Start: fmt.Sprint(r.IntN(3)), End: "4"[:r.IntN(2)]})
			},
		}))
	}
	if _, err := unbound.Open(shard.Info{ID: 1}); err == nil {
		t.Error("a kind with no database opens")
	}
}

// A node is one host, with a key space "accounts" and a kind "bank" in one database.
type node struct {
	*cluster.Cluster
	db *statedb.DB
}

func (n node) Close() error { return errors.Join(n.Cluster.Close(), n.db.Close()) }

var accounts = statedb.NewRangeKind(nil, "accounts", bank{})

func startNodes(t *testing.T, seed uint64, logic bank) (*hosttest.Cluster, map[string]node) {
	nodes := map[string]node{}
	return hosttest.New(t, hosttest.Config{Seed: seed, Open: func(config host.Config) (*host.Host, io.Closer, error) {
		config.Logger, config.LogBytes = slog.New(slog.DiscardHandler), 64<<10
		db, err := statedb.Open(filepath.Join(config.Dir, "state"), statedb.Config{Logger: config.Logger})
		if err != nil {
			return nil, nil, err
		}
		config.Machines = map[string]shard.Factory{"bank": statedb.NewKind(db, "bank", logic).Open}
		space := cluster.Space{Kind: "accounts", Machine: statedb.NewRangeKind(db, "accounts", logic).Open, Oversized: db.Oversized}
		c, err := cluster.Open(cluster.Config{Host: config, Spaces: []cluster.Space{space}})
		if err != nil {
			return nil, nil, errors.Join(err, db.Close())
		}
		nodes[config.Name] = node{c, db}
		return c.Host(), nodes[config.Name], nil
	}}), nodes
}

func TestDepositsCountOnceThroughSplitsPowerCutsAndAMove(t *testing.T) {
	for seed := range uint64(3) {
		synctest.Test(t, func(t *testing.T) { splitCrashAndMove(t, seed) })
	}
}

func splitCrashAndMove(t *testing.T, seed uint64) {
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	defer cancel()
	c, nodes := startNodes(t, seed, bank{})
	rounds, names := 0, strings.Fields("ann bob cy di ed flo gus hal")
	// The names are long, so that the log is collected and a host that was down needs snapshots.
	depositBeside := func(event func()) {
		rounds++
		var wg sync.WaitGroup
		keys := nodes["a"].Keys("accounts")
		for _, name := range names {
			name += strings.Repeat(".", 8<<10)
			wg.Go(func() {
				err := keys.Do(ctx, name, func(ctx context.Context, s host.Shard, _ router.Target) error {
					balance, err := host.Bind(accounts, s).Write(ctx, deposit{name, 1})
					if err == nil && balance != rounds {
						err = fmt.Errorf("the balance is %d after %d deposits", balance, rounds)
					}
					return err
				})
				if err != nil {
					t.Errorf("seed %d: %.300v", seed, err)
				}
			})
		}
		event()
		wg.Wait()
	}
	split := func(key string) func() {
		return func() {
			_, err := nodes["a"].Keys("accounts").Split(ctx, key)
			check(t, err)
		}
	}
	depositBeside(split("e"))
	depositBeside(func() { c.Crash("c") })
	depositBeside(split("c"))
	depositBeside(split("g"))
	for range 2 {
		c.Crash("a")
		c.Crash("b")
		c.Restart("a")
		c.Restart("b")
		depositBeside(func() {})
	}
	depositBeside(func() { c.Restart("c") })
	if _, err := nodes["a"].Keys("accounts").Split(ctx, statedb.Key("bob", "1")); !errors.Is(err, shard.ErrRejected) {
		t.Errorf("a split among one account's keys gives %v", err)
	}
	c.Add("d")
	var ids []shard.ID
	for _, r := range nodes["a"].Keys("accounts").Map().Ranges("", "") {
		ids = append(ids, r.Shard)
	}
	depositBeside(func() { check(t, nodes["a"].Move(ctx, shard.Change{Voters: c.IDs("a", "c", "d")}, ids...)) })
	depositBeside(func() { c.Crash("d"); c.Restart("d") })

	time.Sleep(time.Minute)
	if left, moved := nodes["b"].db.Ranges("accounts"), nodes["d"].db.Ranges("accounts"); len(left) != 0 || len(moved) != 4 {
		t.Errorf("the old host has %v, and the new one %v", left, moved)
	}
	for _, id := range ids {
		sums, err := c.Host("a").Shard(id).Checksums(ctx)
		check(t, err)
		if len(sums) != 3 || sums[0].Err != nil || sums[0].Sum != sums[1].Sum || sums[0].Sum != sums[2].Sum {
			t.Errorf("the hashes of shard %d are %v", id, sums)
		}
	}
}

func TestALongQueryDoesNotHoldUpWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, entered, release := t.Context(), make(chan struct{}), make(chan struct{})
		c, _ := startNodes(t, 0, bank{inQuery: sync.OnceFunc(func() { close(entered); <-release })})
		const id = 1 << 40
		check(t, c.Host("a").Create(ctx, host.Spec{ID: id, Kind: "bank"}))
		s := host.Bind(unbound, c.Host(c.Leader(id)).Shard(id))
		_, err := s.Write(ctx, deposit{"ann", 5})
		check(t, err)
		var wg sync.WaitGroup
		wg.Go(func() {
			if sum, err := s.Read(ctx, statedb.Range{}); sum != 5 || err != nil {
				t.Errorf("the long query gives %d, %v", sum, err)
			}
		})
		<-entered
		began := time.Now()
		_, err = s.Write(ctx, deposit{"ann", 2})
		_, refusal := s.Write(ctx, deposit{"ann", -8})
		sum, readErr := s.Read(ctx, statedb.Prefix("ann"))
		if sum != 7 || errors.Join(err, readErr) != nil || !errors.Is(refusal, errBroke) || time.Since(began) > time.Second {
			t.Errorf("beside it the sum is %d, after %v: %v, %v, %v", sum, time.Since(began), err, readErr, refusal)
		}
		close(release)
		wg.Wait()
		if err := c.Host("a").Shard(id).Split(ctx, id+1, nil); !errors.Is(err, shard.ErrCannotSplit) {
			t.Errorf("a split gives %v", err)
		}
	})
}
