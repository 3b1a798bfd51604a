package main

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/statedb"
)

const kindName = "ledger"

func newKind(db *statedb.DB) shard.Kind[step, receipt, question, int64] {
	return statedb.NewRangeKind(db, kindName, book{})
}

// A bank is one host of the ledger.
type bank struct {
	db      *statedb.DB
	cluster *cluster.Cluster
	books   cluster.TypedKeys[step, receipt, question, int64]
}

func openBank(config host.Config) (*bank, error) {
	db, err := statedb.Open(filepath.Join(config.Dir, "books"), statedb.Config{Logger: config.Logger})
	if err != nil {
		return nil, err
	}
	kind := newKind(db)
	c, err := cluster.Open(cluster.Config{Host: config, Spaces: []cluster.Space{{
		Kind: kindName, Machine: kind.Open, Splits: []string{"i", "r"}, Oversized: db.Oversized, Transactions: db.Transactions(kindName),
	}}})
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return &bank{db, c, cluster.BindKeys(kind, c)}, nil
}

func (b *bank) Close() error { return errors.Join(b.cluster.Close(), b.db.Close()) }

// transfer may be run any number of times, on any hosts, and counts once.
func (b *bank) transfer(ctx context.Context, t transfer) error {
	steps := map[string]step{t.To: {credit, t}}
	if t.From != "" {
		steps[t.From] = step{debit, t}
	}
	_, err := b.books.WriteAtomic(ctx, steps)
	if errors.Is(err, errFunds) {
		// A rejection leaves no trace, so without this a late copy of the transfer could still succeed.
		_, err = b.books.Write(ctx, t.From, step{refuse, t})
		err = cmp.Or[error](err, errRefused)
	}
	if errors.Is(err, errDone) {
		return nil
	}
	return err
}

func (b *bank) balance(ctx context.Context, account string) (int64, error) {
	return b.books.Read(ctx, account, question{Account: account})
}

// total is exact, however many transfers are under way.
func (b *bank) total(ctx context.Context) (sum int64, err error) {
	parts, err := b.books.ReadAllAtomic(ctx, "", "", func(from, to string) question {
		return question{Accounts: statedb.Range{Start: from, End: to}}
	})
	for _, part := range parts {
		sum += part
	}
	return sum, err
}

// move puts the shard that holds an account on other hosts.
func (b *bank) move(ctx context.Context, account string, hosts []string) error {
	return b.cluster.Keys(kindName).Do(ctx, account, func(ctx context.Context, _ host.Shard, to router.Target) error {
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
