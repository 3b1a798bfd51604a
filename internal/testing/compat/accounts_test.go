package compat

import (
	"fmt"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/statedb"
)

// This is the program of the fixtures in testdata/application. They hold its commands,
// values and snapshots, so its types must keep their fields, and its kinds their names.

const (
	// appVersion is the last. Only the entries that host c has yet to apply tell its shards of it.
	appVersion = 3
	// stateDir is the folder of statedb in a host's directory.
	stateDir = "state"

	errPadding = shard.Rejection("the command only fills the log")
)

type deposit struct {
	Key     string
	Amount  int
	Padding []byte
}

// An account has the application's version of its last deposit, so a replica that misreads
// an entry's version differs from the others.
type account struct {
	Balance    int
	AppVersion uint32
}

func (a account) after(d deposit, at shard.Stamp) account {
	return account{a.Balance + d.Amount, at.AppVersion}
}

func (a account) event() string { return fmt.Sprintf("%d in version %d", a.Balance, a.AppVersion) }

type accountKind = shard.Kind[deposit, account, string, account]

// With no database, the first two only encode requests.
var (
	ledger  = statedb.NewRangeKind[deposit, account, string, account](nil, "ledger", onDisk{})
	tenants = statedb.NewKind[deposit, account, string, account](nil, "tenant", onDisk{})
	purses  = shard.InMemory("purse", &inMemory{Accounts: map[string]account{}})
)

func addAccounts(config *cluster.Config, db *statedb.DB) {
	config.Named = map[string]shard.Factory{tenants.Name(): statedb.NewKind(db, tenants.Name(), onDisk{}).Open}
	config.Spaces = append(config.Spaces,
		cluster.Space{Kind: ledger.Name(), Machine: statedb.NewRangeKind(db, ledger.Name(), onDisk{}).Open, Transactions: db.Transactions(ledger.Name())},
		cluster.Space{Kind: purses.Name(), Machine: purses.Open})
}

type onDisk struct{}

var accounts = statedb.NewTable[account]("accounts")

func (onDisk) Apply(tx *statedb.Tx, d deposit, at shard.Stamp) (account, error) {
	if len(d.Padding) > 0 {
		return account{}, errPadding
	}
	a, _ := accounts.Get(tx, d.Key)
	a = a.after(d, at)
	accounts.Set(tx, d.Key, a)
	tx.Emit(d.Key, []byte(a.event()))
	return a, nil
}

func (onDisk) Query(view *statedb.View, key string) (account, error) {
	a, _ := accounts.Get(view, key)
	return a, nil
}

type inMemory struct {
	Keys     router.Range
	Accounts map[string]account
	Events   feed.History
}

func (m *inMemory) Init(info shard.Info) { m.Keys, _ = cluster.RangeOf(info) }

func (m *inMemory) Feed() shard.Feed { return &m.Events }

func (m *inMemory) Apply(d deposit, at shard.Stamp) (account, error) {
	if !m.Keys.Contains(d.Key) {
		return account{}, router.ErrWrongRange
	}
	a := m.Accounts[d.Key].after(d, at)
	m.Accounts[d.Key] = a
	m.Events.Emit(at, d.Key, []byte(a.event()))
	return a, nil
}

func (m *inMemory) Query(key string) (account, error) {
	if !m.Keys.Contains(key) {
		return account{}, router.ErrWrongRange
	}
	return m.Accounts[key], nil
}

func (m *inMemory) Split(child shard.Info) (*inMemory, error) {
	keys, err := cluster.RangeOf(child)
	if err != nil || keys.Generation <= m.Keys.Generation {
		return nil, err
	}
	part := &inMemory{Keys: keys, Accounts: map[string]account{}, Events: m.Events.Split(keys)}
	for key, a := range m.Accounts {
		if keys.Contains(key) {
			part.Accounts[key] = a
			delete(m.Accounts, key)
		}
	}
	m.Keys.End, m.Keys.Generation = keys.Start, keys.Generation
	return part, nil
}
