package compat

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/internal/operator/backup"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// An applicationWriter runs the program, and notes what a later release must find.
type applicationWriter struct {
	*world
	want application
	// cursor is how far the store's events have been noted.
	cursor string
}

func (w *world) writeApplication() {
	w.program, w.appVersion, w.unsettled = withAccounts, appVersion-1, true
	a := &applicationWriter{world: w, want: application{
		Accounts: map[string]map[string]account{}, Histories: map[string]history{}, Settled: map[string]string{},
		Splits: map[string]map[shard.ID]string{}, Participant: w.marshalVote(),
	}}
	// The small log is soon collected.
	w.start(host.Config{Founders: map[string]string{"a": "a", "b": "b", "c": "c"}, LogBytes: 1 << 20}, "a", "b", "c")
	b := w.hosts["b"]
	w.must(b.cluster.SetBalance(w.ctx, false))
	names := b.cluster.Names(tenants.Name())
	ids, err := names.Create(w.ctx, tenant, deletedTenant)
	w.must(errors.Join(err, names.Delete(w.ctx, deletedTenant)))
	a.want.Tenant, a.want.DeletedTenant = ids[0], ids[1]
	w.must(b.cluster.Host().Create(w.ctx, host.Spec{ID: claimedID, Kind: tenants.Name(), Voters: w.ids("c")}))

	a.beginHistories()
	a.writeRound("unsplit")
	_, err = b.Split(w.ctx, 4000)
	w.must(err)
	for _, kind := range []accountKind{ledger, purses} {
		_, err = b.cluster.Keys(kind.Name()).Split(w.ctx, "m")
		w.must(err)
	}
	a.writeRound("split")
	a.writeDoubts("stored")
	a.want.Refused = uint64(time.Now().UnixMicro())
	for _, sides := range [][2]side{storeSides, ledgerSides} {
		w.send(sides[0], txnfmt.None, w.request(txnfmt.Inquire, a.want.Refused, sides, 0, "late"))
	}
	var export bytes.Buffer
	w.must(b.cluster.Host().Shard(a.want.Tenant).Export(w.ctx, &export))
	w.must(os.WriteFile(w.path(tenantExport), export.Bytes(), 0o600))
	w.must(w.importTenant("b", importedID))
	a.want.Exported = maps.Clone(a.want.Accounts[tenants.Name()])
	a.collectLogs()
	w.stopAll()

	// Host c is left as a crash leaves it: the last round is only in its log.
	putBackStore, putBackState := w.keepCopy("c", datadir.Store), w.keepCopy("c", stateDir)
	w.appVersion = appVersion
	w.start(host.Config{}, "a", "b", "c")
	h := w.hosts["b"].cluster.Host()
	w.await("the hosts to report their new version", func() bool {
		return !slices.ContainsFunc(h.Members(), func(m host.Member) bool { return !m.Live || m.AppVersion != appVersion })
	})
	w.must(h.FinishUpgrade(w.ctx))
	a.writeRound("logged")
	a.want.Entries, a.want.Shards = w.scan("b", ops.Scan{Prefix: []byte(watchedPrefix)}), w.shards()
	a.writeDoubts("logged")
	a.writeBackups()
	w.verify("b")
	w.stopAll()
	putBackStore()
	putBackState()

	for _, name := range []string{"a", "b", "c"} {
		a.want.Splits[name] = w.storedSplits(name)
	}
	data, err := json.Marshal(a.want)
	w.must(errors.Join(err, os.WriteFile(w.path(contentsName), data, 0o600)))
}

// beginHistories takes the cursors, and gives the store's history a flush and an expiry.
func (a *applicationWriter) beginHistories() {
	for _, kind := range accountKinds {
		watcher := a.watchAccounts("b", kind, feed.Cursor{})
		a.want.Histories[kind.Name()] = history{watcher.Cursor().String(), map[string][]string{}}
		a.want.Accounts[kind.Name()] = map[string]account{}
		watcher.Close()
	}
	watch, err := a.hosts["b"].Watch(a.ctx, ops.WatchRequest{Key: []byte(watchedPrefix)})
	a.must(err)
	a.cursor = watch.Cursor()
	a.want.Histories[kv.Kind] = history{a.cursor, map[string][]string{}}
	watch.Close()

	a.must(a.hosts["b"].Flush(a.ctx))
	a.noteStoreEvents(2)
	a.do(2, ops.Txn{Ops: []ops.Op{{Kind: ops.Put, Key: []byte(watchedPrefix + "brief"), Expiry: ops.After(time.Millisecond)}}})
}

func (a *applicationWriter) noteStoreEvents(n int) {
	a.t.Helper()
	a.cursor = a.readStoreEvents("b", a.cursor, n, a.want.Histories[kv.Kind].Events)
}

// do runs a transaction of the store that makes so many events.
func (a *applicationWriter) do(events int, txn ops.Txn) []ops.Result {
	a.t.Helper()
	outcome, err := a.hosts["b"].Do(a.ctx, txn)
	a.must(err)
	a.noteStoreEvents(events)
	return outcome.Results
}

func (a *applicationWriter) noteDeposit(kind accountKind, key string, amount int) {
	after := account{a.want.Accounts[kind.Name()][key].Balance + amount, a.appVersion}
	a.want.Accounts[kind.Name()][key] = after
	events := a.want.Histories[kind.Name()].Events
	events[key] = append(events[key], after.event())
}

// writeRound writes to every shard, and ends with a transaction in the store and one in the ledger.
func (a *applicationWriter) writeRound(round string) {
	c := a.hosts["b"].cluster
	// These tags are in the three shards that the store has after its split.
	for _, tag := range []string{"{b}", "{c}", "{a}"} {
		key := func(name string) []byte { return []byte(watchedPrefix + tag + name) }
		a.do(5, ops.Txn{Ops: []ops.Op{
			{Kind: ops.Put, Key: key(round), Value: []byte("\x00\xff" + round)},
			{Kind: ops.Put, Key: key("lease"), Value: []byte(round), Expiry: distant},
			{Kind: ops.Put, Key: key("gone")},
			{Kind: ops.SetBit, Key: key("bits"), N: int64(len(round))},
			{Kind: ops.IncrementFloat, Key: key("float"), Value: []byte("1.25")},
		}})
		a.do(1, ops.Txn{Ops: []ops.Op{
			{Kind: ops.Renew, Key: key("lease"), Expiry: ops.Expiry{Mode: ops.Absolute, Millis: distant.Millis + 1}},
			{Kind: ops.Delete, Key: key("gone")},
		}})
	}
	// The index describes a value of this size.
	a.do(1, ops.Txn{Ops: []ops.Op{{Kind: ops.Put, Key: []byte(largeKey(round)), Value: []byte(strings.Repeat("long", 5000)), Expiry: distant}}})
	// A copy across shards has commands of its own.
	a.do(1, ops.Txn{Ops: []ops.Op{{Kind: ops.Copy, Key: []byte(watchedPrefix + "{a}copy"), Value: []byte(watchedPrefix + "{b}lease")}}})

	for _, kind := range accountKinds {
		for _, key := range []string{"apple", "zebra"} {
			var err error
			if d := (deposit{Key: key, Amount: len(round)}); kind.Name() == tenants.Name() {
				_, err = cluster.BindNames(kind, c).Write(a.ctx, tenant, d)
			} else {
				_, err = cluster.BindKeys(kind, c).Write(a.ctx, key, d)
			}
			a.must(err)
			a.noteDeposit(kind, key, len(round))
		}
	}

	seq := uint64(len(a.want.Transfers) + 1)
	a.want.Transfers = append(a.want.Transfers, transfer{a.do(2, storeTransfer(seq)), a.ledgerTransfer(seq)})
	a.noteDeposit(ledger, "apple", -1)
	a.noteDeposit(ledger, "zebra", 1)
}

func largeKey(round string) string { return watchedPrefix + "{c}large/" + round }

func (a *applicationWriter) writeDoubts(round string) {
	for key, commits := range a.leaveInDoubt(storeSides, round) {
		if commits {
			a.want.Settled[key] = strconv.Itoa(doubtfulAmount)
		}
	}
	for key, commits := range a.leaveInDoubt(ledgerSides, round) {
		if a.want.Accounts[ledger.Name()][key] = (account{}); commits {
			a.noteDeposit(ledger, key, doubtfulAmount)
		}
	}
}

// collectLogs fills the logs until every replica has a checkpoint of all that it has applied.
// A release that misreads a database then cannot hide that by applying the log again.
func (a *applicationWriter) collectLogs() {
	a.verify("b")
	for name, m := range a.hosts {
		replicas, err := m.cluster.Host().Replicas(a.ctx)
		a.must(err)
		a.await(fmt.Sprintf("the checkpoints of host %s", name), func() bool {
			stored, err := a.checkpoints(name, m.cluster.Host().ID())
			if err != nil { // the log was read as it changed
				return false
			}
			for _, r := range replicas {
				if stored[r.ID].index >= r.Applied {
					continue
				}
				_, err := host.Bind(tenants, m.cluster.Host().Shard(importedID)).Write(a.ctx, deposit{Padding: make([]byte, 128<<10)})
				if !errors.Is(err, errPadding) {
					a.t.Fatalf("filling the log: %v", err)
				}
				return false
			}
			return true
		})
	}
}

// writeBackups runs while transactions are in doubt, so both backups have to account for them.
func (a *applicationWriter) writeBackups() {
	b := a.hosts["b"]
	var stream bytes.Buffer
	a.must(b.cluster.Backup(a.ctx, &stream))
	a.must(os.WriteFile(a.path(applicationBackup), stream.Bytes(), 0o600))

	capture, err := b.Capture(a.ctx)
	a.must(err)
	defer capture.Close()
	_, err = backup.WriteInstant(a.path("backup"), "fixture", func(slot int, restart func() (io.Writer, error)) (uint64, uint64, error) {
		id := b.cluster.Keys(kv.Kind).Map().Find(ops.SlotKey(slot)).Shard
		out, err := restart()
		a.must(err)
		index, err := capture.Dump(a.ctx, id, out)
		return uint64(id), index, err
	}, func(backup.File) {})
	a.must(err)
}
