package kv

import (
	"bytes"
	"log/slog"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

var (
	allSlots = span{0, ops.Slots - 1, 1}
	quiet    = slog.New(slog.DiscardHandler)
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func testDB(t testing.TB, fs vfs.FS) *DB {
	t.Helper()
	db, err := openDB(fs, "store", Config{Logger: quiet})
	must(t, err)
	t.Cleanup(func() { _ = db.Close() })
	return db
}

// A replica drives one machine as a host would.
type replica struct {
	*machine
	t     testing.TB
	index uint64
	now   int64
}

func openReplica(t testing.TB, db *DB, id shard.ID, slots span) *replica {
	t.Helper()
	m, err := db.open(id, slots)
	must(t, err)
	return &replica{machine: m, t: t, now: 1000}
}

func newReplica(t testing.TB) *replica { return openReplica(t, testDB(t, vfs.NewMem()), 1, allSlots) }

func (r *replica) command(data []byte) []byte {
	r.t.Helper()
	r.index++
	commands := []shard.Command{{Index: r.index, Time: time.UnixMilli(r.now), Data: data}}
	must(r.t, r.Apply(commands))
	return commands[0].Result
}

func (r *replica) commit() {
	r.t.Helper()
	must(r.t, r.Commit(shard.Mark{Index: r.index, Data: appendNumbers(nil, r.index)}))
}

func (r *replica) run(txn ops.Txn) ([]ops.Result, error) {
	r.t.Helper()
	return resultsOf(r.command(encodeTxn(&txn, view{})))
}

func (r *replica) do(o ops.Op) ops.Result {
	r.t.Helper()
	results, err := r.run(ops.Txn{Ops: []ops.Op{o}, Partial: true})
	must(r.t, err)
	return results[0]
}

func (r *replica) read(v view, o ops.Op) ([]ops.Result, error) {
	r.t.Helper()
	r.commit()
	reply, err := r.Query(encodeTxn(&ops.Txn{Ops: []ops.Op{o}}, v))
	must(r.t, err)
	return resultsOf(reply)
}

func resultsOf(reply []byte) ([]ops.Result, error) {
	d := newDecoder(reply)
	if err := d.status(); err != nil {
		return nil, err
	}
	d.time()
	results := make([]ops.Result, d.upTo(ops.MaxOps))
	for i := range results {
		results[i] = d.result()
	}
	return results, d.finish()
}

func (r *replica) image() []byte {
	r.t.Helper()
	r.commit()
	s, err := r.Snapshot()
	must(r.t, err)
	var b bytes.Buffer
	n, err := s.WriteTo(&b)
	must(r.t, err)
	must(r.t, s.Close())
	if n != int64(b.Len()) {
		r.t.Fatalf("WriteTo reported %d bytes of %d", n, b.Len())
	}
	return b.Bytes()
}

// stored counts the database's keys that have a prefix.
func stored(t testing.TB, db *DB, prefix byte) (n int) {
	t.Helper()
	must(t, iterate(db.pebble, &pebble.IterOptions{LowerBound: []byte{prefix}, UpperBound: []byte{prefix + 1}}, func(it *pebble.Iterator) error {
		for ok := it.First(); ok; ok = it.Next() {
			n++
		}
		return nil
	}))
	return n
}

func put(key, value string) ops.Op {
	return ops.Op{Kind: ops.Put, Key: []byte(key), Value: []byte(value)}
}
func on(kind ops.Kind, key string) ops.Op { return ops.Op{Kind: kind, Key: []byte(key)} }
func at(ms int64) ops.Expiry              { return ops.Expiry{Mode: ops.Absolute, Millis: ms} }

func putUntil(key, value string, ms int64) ops.Op {
	o := put(key, value)
	o.Expiry = at(ms)
	return o
}
