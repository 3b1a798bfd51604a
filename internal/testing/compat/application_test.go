package compat

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"testing"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/wal"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/internal/operator/backup"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

const (
	applicationFixtures = "testdata/application"
	firstApplication    = applicationFixtures + "/format-2.zip"

	// These files lie beside the hosts' directories.
	applicationBackup = "application.backup"
	tenantExport      = "tenant.export"

	tenant, deletedTenant = "acme", "gone"
	// watchedPrefix begins all the store's keys but those of the transactions in doubt.
	watchedPrefix = "k/"

	// Only host c has claimedID. The export is imported as importedID, and by the test as newID.
	claimedID, importedID, newID = cluster.DirectoryID + 1, cluster.DirectoryID + 2, cluster.DirectoryID + 3
)

var accountKinds = []accountKind{ledger, tenants, purses}

// application is what a fixture of testdata/application must hold, once its transactions are
// settled. It is stored as JSON beside the directories, so it may only gain fields.
type application struct {
	// Entries are the store's keys that have watchedPrefix, and Settled the values of its others.
	Entries []ops.Entry
	Settled map[string]string
	// Accounts and Histories are by kind. Exported is the tenant's accounts in the export.
	Accounts  map[string]map[string]account
	Histories map[string]history
	Exported  map[string]account

	Shards                []string
	Tenant, DeletedTenant shard.ID
	// Splits are those that the latest checkpoints list, by host and shard.
	Splits map[string]map[shard.ID]string

	// Transfers are the outcomes of the finished transactions, whose sequence numbers count from 1.
	Transfers []transfer
	// Refused is the time of an attempt that was asked about before it voted, and so never may.
	Refused uint64
	// Participant is a marshalled one that has voted.
	Participant []byte
}

// A history is the events, by key, that follow a cursor.
type history struct {
	Cursor string
	Events map[string][]string
}

func (h history) count() (n int) {
	for _, events := range h.Events {
		n += len(events)
	}
	return n
}

type transfer struct {
	Store  []ops.Result
	Ledger [][]byte
}

func TestEveryReleasesApplicationOpensWhole(t *testing.T) {
	t.Parallel()
	checkEach(t, applicationFixtures, checkApplication, "format-2.zip")
}

func unpackApplication(t *testing.T, path string) (w *world, want application) {
	w = newWorld(t)
	w.program, w.appVersion = withAccounts, appVersion
	w.extract(path)
	data, err := os.ReadFile(w.path(contentsName))
	w.must(errors.Join(err, json.Unmarshal(data, &want)))
	return w, want
}

func checkApplication(t *testing.T, path string) {
	w, want := unpackApplication(t, path)
	for _, name := range []string{"a", "b", "c"} {
		if wantEqual(w, "the splits in the log of "+name, w.storedSplits(name), want.Splits[name]); len(want.Splits[name]) < 3 {
			t.Fatalf("host %s has the splits %v, want one in each key space", name, want.Splits[name])
		}
	}
	w.checkMarshalledVote(want.Participant)
	w.checkStoredState(want)

	w.start(host.Config{}, "a", "b", "c")
	for i, first := range want.Transfers {
		seq := uint64(i + 1)
		outcome, err := w.hosts["a"].Do(w.ctx, storeTransfer(seq))
		w.must(err)
		wantEqual(w, "a retry", transfer{outcome.Results, w.ledgerTransfer(seq)}, first)
	}
	w.wantStore("c", want)
	w.wantAccounts("c", want)
	w.wantHistories("c", want)
	wantEqual(w, "the shards", w.shards(), want.Shards)
	w.checkImports(want)
	// The name of a deleted shard is free, and its ID is not.
	ids, err := w.hosts["a"].cluster.Names(tenants.Name()).Create(w.ctx, tenant, deletedTenant)
	if w.must(err); ids[0] != want.Tenant || ids[1] == want.Tenant || ids[1] == want.DeletedTenant {
		t.Errorf("the names have the shards %v, and had %d and %d", ids, want.Tenant, want.DeletedTenant)
	}
	w.verify("b")
	w.stopAll()

	w.checkBackups(want)
}

// checkStoredState checks what other hosts, or the settling of transactions, would otherwise repair or hide.
func (w *world) checkStoredState(want application) {
	w.unsettled = true
	w.start(host.Config{}, "a")
	a := w.hosts["a"].cluster
	if h := a.Host(); h.Level() != 2 || h.AppVersion() != appVersion {
		w.t.Errorf("the host is at level %d and version %d, want 2 and %d", h.Level(), h.AppVersion(), appVersion)
	}
	names, err := a.Names(tenants.Name()).List(w.ctx)
	w.must(err)
	wantEqual(w, "the names that a host knows by itself", names, []string{tenant})

	// No live host has a replica of this shard, so only the registry knows it.
	w.start(host.Config{}, "b")
	if err := a.Host().Create(w.ctx, host.Spec{ID: claimedID, Kind: tenants.Name(), Voters: w.ids("a")}); !errors.Is(err, shard.ErrIDTaken) {
		w.t.Errorf("a second spec for an ID got %v", err)
	}

	w.start(host.Config{}, "c")
	w.verify("b")
	for _, sides := range [][2]side{storeSides, ledgerSides} {
		w.send(sides[0], txnfmt.TooOld, w.request(txnfmt.Prepare, want.Refused, sides, 0, "late"))
	}
	for _, round := range []string{"stored", "logged"} {
		locked := ledgerSides[0].prefix + round + "/half voted"
		if _, err := host.Bind(ledger, a.Host().Shard(w.shardOf(ledgerSides[0]))).Read(w.ctx, locked); !errors.Is(err, multishard.ErrLocked) {
			w.t.Errorf("a read of %q, which is in doubt, got %v", locked, err)
		}
	}
	w.stopAll()
	w.unsettled = false
}

func (w *world) checkImports(want application) {
	// The first is a repeat, which the stored digest of the import allows.
	for _, id := range []shard.ID{importedID, newID} {
		w.must(w.importTenant("a", id))
		for key, a := range want.Exported {
			got, err := host.Bind(tenants, w.hosts["c"].cluster.Host().Shard(id)).Read(w.ctx, key)
			w.must(err)
			wantEqual(w, fmt.Sprintf("%s in shard %d", key, id), got, a)
		}
	}
	h := w.hosts["a"].cluster.Host()
	var later bytes.Buffer
	w.must(h.Shard(want.Tenant).Export(w.ctx, &later))
	if err := h.Import(w.ctx, importSpec(importedID), &later); !errors.Is(err, shard.ErrIDTaken) {
		w.t.Errorf("an import of other data got %v", err)
	}
}

func (w *world) checkBackups(want application) {
	data, err := os.ReadFile(w.path(applicationBackup))
	w.must(err)
	w.start(host.Config{}, "copy")
	w.must(w.hosts["copy"].cluster.Restore(w.ctx, bytes.NewReader(data)))
	w.wantStore("copy", want)
	w.wantAccounts("copy", want)
	w.stopAll()

	if m, err := backup.Check(w.path("backup")); err != nil || !m.Instant {
		w.t.Fatalf("the store's backup is not of one instant: %v", err)
	}
	w.program = storeOnly
	w.restoreBackup()
	w.wantStore("restored", want)
}

// wantStore waits for the transactions in doubt, as any read of their keys does.
func (w *world) wantStore(through string, want application) {
	w.t.Helper()
	settled := map[string]string{}
	for _, e := range w.scan(through, ops.Scan{Prefix: []byte("doubt/")}) {
		settled[string(e.Key)] = string(e.Value)
	}
	wantEqual(w, "the keys that were in doubt, on "+through, settled, want.Settled)
	wantEqual(w, "the keys on "+through, w.scan(through, ops.Scan{Prefix: []byte(watchedPrefix)}), want.Entries)
	// For a large value, the answer comes from the index.
	for _, e := range want.Entries {
		outcome, err := w.hosts[through].Do(w.ctx, ops.Txn{Ops: []ops.Op{{Kind: ops.Stat, Key: e.Key}}})
		w.must(err)
		if r := outcome.Results[0]; r.Version != e.Version || r.Expires != e.Expires || r.N != int64(len(e.Value)) {
			w.t.Errorf("%q is %+v, want version %d, expiry %d and %d bytes", e.Key, r, e.Version, e.Expires, len(e.Value))
		}
	}
}

func (w *world) wantAccounts(through string, want application) {
	w.t.Helper()
	c := w.hosts[through].cluster
	for _, kind := range accountKinds {
		got := map[string]account{}
		for key := range want.Accounts[kind.Name()] {
			var err error
			if kind.Name() == tenants.Name() {
				got[key], err = cluster.BindNames(kind, c).Read(w.ctx, tenant, key)
			} else {
				got[key], err = cluster.BindKeys(kind, c).Read(w.ctx, key, key)
			}
			w.must(err)
		}
		wantEqual(w, "the accounts of "+kind.Name()+" on "+through, got, want.Accounts[kind.Name()])
	}
}

func (w *world) wantHistories(through string, want application) {
	w.t.Helper()
	h, got := want.Histories[kv.Kind], map[string][]string{}
	w.readStoreEvents(through, h.Cursor, h.count(), got)
	wantEqual(w, "the store's events", got, h.Events)
	for _, kind := range accountKinds {
		h, got := want.Histories[kind.Name()], map[string][]string{}
		after, err := feed.ParseCursor(h.Cursor)
		w.must(err)
		watcher := w.watchAccounts(through, kind, after)
		for _, e := range take(w, watcher.Events(w.ctx), h.count()) {
			got[string(e.Key)] = append(got[string(e.Key)], string(e.Value))
		}
		watcher.Close()
		wantEqual(w, "the events of "+kind.Name(), got, h.Events)
	}
}

// readStoreEvents adds the n events after a cursor to those of their keys, and returns the next cursor.
func (w *world) readStoreEvents(through, after string, n int, events map[string][]string) string {
	w.t.Helper()
	watch, err := w.hosts[through].Watch(w.ctx, ops.WatchRequest{Key: []byte(watchedPrefix), After: after})
	w.must(err)
	defer watch.Close()
	for _, e := range take(w, watch.Events(w.ctx), n) {
		key := string(e.Key)
		if e.Type == ops.EventFlush {
			key = fmt.Sprintf("slots %d to %d", e.FirstSlot, e.LastSlot)
		}
		events[key] = append(events[key], fmt.Sprintf("type %d, operation %d, version %d, expiry %d, value %.20q with checksum %08x, more %t",
			e.Type, e.Op, e.Version, e.Expires, e.Value, crc32.ChecksumIEEE(e.Value), e.More))
	}
	return watch.Cursor()
}

func (w *world) watchAccounts(through string, kind accountKind, after feed.Cursor) (watcher feed.Watcher) {
	w.t.Helper()
	var err error
	if c := w.hosts[through].cluster; kind.Name() == tenants.Name() {
		watcher, err = c.Names(kind.Name()).Watch(w.ctx, tenant, feed.Options{After: after})
	} else {
		watcher, err = c.Keys(kind.Name()).Watch(w.ctx, feed.Options{After: after})
	}
	w.must(err)
	return watcher
}

func storeTransfer(seq uint64) ops.Txn {
	return ops.Txn{ID: shard.RequestID{Client: 7, Seq: seq}, Ops: []ops.Op{
		{Kind: ops.Increment, Key: []byte(watchedPrefix + "{b}balance"), N: -1},
		{Kind: ops.Increment, Key: []byte(watchedPrefix + "{a}balance"), N: 1},
	}}
}

func (w *world) ledgerTransfer(seq uint64) (results [][]byte) {
	txn := multishard.Transaction{ID: shard.RequestID{Client: 7, Seq: seq}}
	for _, d := range []deposit{{Key: "apple", Amount: -1}, {Key: "zebra", Amount: 1}} {
		command, err := ledger.EncodeCommand(d)
		w.must(err)
		txn.Parts = append(txn.Parts, multishard.Part{Key: d.Key, Command: command})
	}
	outcome, err := w.hosts["b"].cluster.Keys(ledger.Name()).Transact(w.ctx, txn)
	w.must(err)
	return outcome.Results
}

func importSpec(id shard.ID) host.Spec { return host.Spec{ID: id, Params: []byte("imported")} }

func (w *world) importTenant(through string, id shard.ID) error {
	data, err := os.ReadFile(w.path(tenantExport))
	w.must(err)
	return w.hosts[through].cluster.Host().Import(w.ctx, importSpec(id), bytes.NewReader(data))
}

type checkpoint struct {
	index uint64
	// splits has the index and term of each.
	splits string
}

// checkpoints returns the latest of each shard in a host's log.
func (w *world) checkpoints(name string, id shard.HostID) (map[shard.ID]checkpoint, error) {
	latest := map[shard.ID]checkpoint{}
	return latest, wal.Read(vfs.OS, w.path(name, datadir.Log), uint64(id), func(_ wal.Batch, batch []byte) error {
		return codec.DecodeBatch(batch, func(r *codec.Record) error {
			if r.Kind == codec.RecordCheckpoint {
				c := checkpoint{index: r.Snapshot.Meta.Index}
				for _, split := range r.Splits {
					c.splits += fmt.Sprintf("%d in term %d;", split.Index, split.Term)
				}
				latest[r.Shard] = c
			}
			return nil
		})
	})
}

// storedSplits reads the log of a stopped host. Only a replica that has missed a split would show the list.
func (w *world) storedSplits(name string) map[shard.ID]string {
	stored, err := datadir.Check(w.path(name), name)
	w.must(err)
	latest, err := w.checkpoints(name, stored.Self.ID)
	w.must(err)
	splits := map[shard.ID]string{}
	for id, c := range latest {
		if c.splits != "" {
			splits[id] = c.splits
		}
	}
	return splits
}
