package main

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/statedb"
)

type bookKind = shard.Kind[step, receipt, question, statement]

func newKind(db *statedb.DB) bookKind { return statedb.NewRangeKind(db, "ledger", book{}) }

// A bank is one host of the ledger.
type bank struct {
	db       *statedb.DB
	cluster  *cluster.Cluster
	accounts *cluster.Keys
	kind     bookKind

	stop    context.CancelFunc
	sweeper sync.WaitGroup
}

func openBank(config host.Config) (*bank, error) {
	db, err := statedb.Open(filepath.Join(config.Dir, "books"), statedb.Config{Logger: config.Logger})
	if err != nil {
		return nil, err
	}
	kind := newKind(db)
	c, err := cluster.Open(cluster.Config{
		Host:   config,
		Spaces: []cluster.Space{{Kind: kind.Name(), Machine: kind.Open, Splits: []string{"i", "r"}, Oversized: db.Oversized}},
	})
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	ctx, stop := context.WithCancel(context.Background())
	b := &bank{db: db, cluster: c, accounts: c.Keys(kind.Name()), kind: kind, stop: stop}
	b.sweeper.Go(func() { b.sweep(ctx, config.Logger) })
	return b, nil
}

func (b *bank) Close() error {
	b.stop()
	b.sweeper.Wait()
	return errors.Join(b.cluster.Close(), b.db.Close())
}

func (b *bank) do(ctx context.Context, account, op string, t transfer) (r receipt, err error) {
	err = b.accounts.Do(ctx, account, func(ctx context.Context, s host.Shard, _ router.Target) (err error) {
		r, err = host.Bind(b.kind, s).Write(ctx, step{op, t})
		return err
	})
	return r, err
}

var errFunds = errors.New("insufficient funds")

// transfer may be run any number of times, on any hosts, and counts once.
func (b *bank) transfer(ctx context.Context, t transfer) error {
	if t.From == "" {
		_, err := b.do(ctx, t.To, credit, t)
		return err
	}
	r, err := b.do(ctx, t.From, debit, t)
	if err != nil {
		return err
	} else if r.Refused {
		return errFunds
	}
	return b.deliver(ctx, t)
}

func (b *bank) deliver(ctx context.Context, t transfer) error {
	if _, err := b.do(ctx, t.To, credit, t); err != nil {
		return err
	}
	_, err := b.do(ctx, t.From, settle, t)
	return err
}

// sweep delivers what was debited by a host and a client that both gave up.
func (b *bank) sweep(ctx context.Context, log *slog.Logger) {
	for tick := time.Tick(time.Second); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		if err := b.deliverOwed(ctx); err != nil && ctx.Err() == nil {
			log.Warn("some transfers are not yet delivered", "error", err)
		}
	}
}

func (b *bank) deliverOwed(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return b.accounts.Each(ctx, "", "", func(ctx context.Context, s host.Shard, to router.Target) error {
		// A stale answer does no harm, since every step can be repeated.
		answer, err := host.Bind(b.kind, s).ReadStale(ctx, question{Accounts: statedb.Range{Start: to.From, End: to.To}, Owed: true})
		for _, t := range answer.Owed {
			err = errors.Join(err, b.deliver(ctx, t))
		}
		return err
	})
}

func (b *bank) balance(ctx context.Context, account string) (sum int64, err error) {
	err = b.accounts.Do(ctx, account, func(ctx context.Context, s host.Shard, _ router.Target) error {
		answer, err := host.Bind(b.kind, s).Read(ctx, question{Account: account})
		sum = answer.Sum
		return err
	})
	return sum, err
}

// total asks all shards at once. It is exact only while no transfer is under way.
func (b *bank) total(ctx context.Context) (int64, error) {
	var sum atomic.Int64
	err := b.accounts.Each(ctx, "", "", func(ctx context.Context, s host.Shard, to router.Target) error {
		answer, err := host.Bind(b.kind, s).Read(ctx, question{Accounts: statedb.Range{Start: to.From, End: to.To}})
		sum.Add(answer.Sum)
		return err
	})
	return sum.Load(), err
}

// move puts the shard that holds an account on other hosts.
func (b *bank) move(ctx context.Context, account string, hosts []string) error {
	return b.accounts.Do(ctx, account, func(ctx context.Context, _ host.Shard, to router.Target) error {
		var change shard.Change
		for _, name := range hosts {
			member, err := b.cluster.Host().Lookup(name)
			if err != nil {
				return err
			}
			change.Voters = append(change.Voters, member.ID)
		}
		return b.cluster.Move(ctx, change, to.Shard)
	})
}
