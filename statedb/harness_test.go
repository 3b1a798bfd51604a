package statedb

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/shard"
)

var (
	quiet = slog.New(slog.DiscardHandler)

	red, blue = NewTable[string]("red"), NewTable[string]("blue")
	// library stands for a table of the library's own.
	library = Table[string]{name: "locks", stored: "l" + tableEnd}
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openOn(disk *memfs.FS) (*DB, error) {
	dir := fmt.Sprintf("/disk-%p", disk)
	defer vfs.Mount(dir, disk)()
	return Open(dir, Config{Logger: quiet})
}

func testDB(t testing.TB, disk *memfs.FS) *DB {
	t.Helper()
	db, err := openOn(disk)
	must(t, err)
	t.Cleanup(func() { _ = db.Close() })
	return db
}

// script is logic whose commands and queries are functions.
type script struct{}

type (
	command = func(*Tx) error
	query   = func(*View) (string, error)
)

func (script) Apply(tx *Tx, c command, _ shard.Stamp) (struct{}, error) { return struct{}{}, c(tx) }
func (script) Query(v *View, q query) (string, error)                   { return q(v) }

// A driver calls one machine as a host would.
type driver struct {
	rangeMachine[command, struct{}, query, string]
}

func rangeInfo(id shard.ID, start, end string, generation uint64) shard.Info {
	p := protowire.AppendString(protowire.AppendTag(nil, 1, protowire.BytesType), start)
	p = protowire.AppendString(protowire.AppendTag(p, 2, protowire.BytesType), end)
	return shard.Info{ID: id, Kind: "space", Params: protowire.AppendVarint(protowire.AppendTag(p, 3, protowire.VarintType), generation)}
}

var wholeSpace = rangeInfo(1, "", "", 1)

// openDriver opens a shard of a key space, or with no parameters one that has its own keys.
func openDriver(db *DB, info shard.Info) (d driver, err error) {
	var e extent
	if len(info.Params) > 0 {
		e, err = extentOf(info)
	}
	if err == nil {
		d.machine, err = openMachine[command, struct{}, query, string](db, info, e, script{})
	}
	d.splitter = splitter{d.replica}
	return d, err
}

func drive(t testing.TB, db *DB, info shard.Info) driver {
	t.Helper()
	d, err := openDriver(db, info)
	must(t, err)
	return d
}

func (d driver) apply(index uint64, c command) error {
	_, err := d.Apply(c, shard.Stamp{Index: index})
	return err
}

func (d driver) commit(index uint64) error {
	return d.Commit(shard.Mark{Index: index, Slot: uint32(index % 2), Data: fmt.Append(nil, index)})
}

// put commits the keys in every table.
func (d driver) put(index uint64, value string, keys ...string) error {
	err := d.apply(index, func(tx *Tx) error {
		for _, key := range keys {
			red.Set(tx, key, value)
			blue.Set(tx, key, value)
			library.Set(tx, key, value)
		}
		return nil
	})
	return errors.Join(err, d.commit(index))
}

func list(r Reader, table Table[string]) string {
	var pairs []string
	for key, value := range table.Scan(r, r.Keys()) {
		pairs = append(pairs, key+"="+value)
	}
	return strings.Join(pairs, " ")
}

// has checks that every table has just the given pairs.
func (d driver) has(t testing.TB, want string) {
	t.Helper()
	for _, table := range []Table[string]{red, blue, library} {
		got, err := d.Query(func(v *View) (string, error) { return list(v, table), nil })
		if err != nil || got != want {
			t.Fatalf("shard %d has %.200q in table %s, want %.200q: %v", d.info.ID, got, table.name, want, err)
		}
	}
}

func bytesOf(s shard.Snapshot, err error) ([]byte, error) {
	if s == nil || err != nil {
		return nil, err
	}
	var b bytes.Buffer
	_, err = s.WriteTo(&b)
	return b.Bytes(), errors.Join(err, s.Close())
}

// imageOf returns the snapshot that another host would send of a shard with these keys.
func imageOf(t testing.TB, info shard.Info, value string, keys ...string) []byte {
	t.Helper()
	d := drive(t, testDB(t, memfs.New()), info)
	must(t, d.put(1, value, keys...))
	image, err := bytesOf(d.Snapshot())
	must(t, err)
	return image
}

func (d driver) install(index uint64, image []byte) error {
	if err := d.Restore(bytes.NewReader(image)); err != nil {
		return err
	}
	return d.commit(index)
}

// contents returns all that the database has, but its format.
func contents(t testing.TB, db *DB) string {
	t.Helper()
	var b strings.Builder
	must(t, pebbledb.Iterate(db.disk.Pebble, &pebble.IterOptions{LowerBound: []byte{prefixFormat + 1}}, func(it *pebble.Iterator) error {
		for ok := it.First(); ok; ok = it.Next() {
			fmt.Fprintf(&b, "%q=%q\n", it.Key(), it.Value()[:min(len(it.Value()), 40)])
		}
		return nil
	}))
	for _, r := range db.Ranges("space") {
		fmt.Fprintln(&b, r)
	}
	return b.String()
}

func numbered(prefix string, n int) (keys []string) {
	for i := range n {
		keys = append(keys, fmt.Sprintf("%s%04d", prefix, i))
	}
	return keys
}
