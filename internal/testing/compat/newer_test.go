package compat

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/internal/operator/backup"
	"github.com/rafthost/raft-host/shard"
)

// future is a version that no format has yet.
const future = 9

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func newerIdentity(b []byte) []byte {
	b[11] = future
	b = b[:len(b)-crc32.Size]
	return binary.BigEndian.AppendUint32(b, crc32.Checksum(b, castagnoli))
}

func newerLog(b []byte) []byte {
	b[8] = future
	binary.LittleEndian.PutUint32(b[40:], crc32.Checksum(b[:40], castagnoli))
	return b
}

func replacing(from, to string) func([]byte) []byte {
	return func(b []byte) []byte { return bytes.Replace(b, []byte(from), []byte(to), 1) }
}

// rewrite changes the first file that matches, and returns its name.
func (w *world) rewrite(pattern string, change func([]byte) []byte) string {
	paths, _ := filepath.Glob(w.path(pattern))
	if len(paths) == 0 {
		w.t.Fatalf("there is no %s", pattern)
	}
	data, err := os.ReadFile(paths[0])
	w.must(err)
	w.must(os.WriteFile(paths[0], change(data), 0o600))
	return filepath.Base(paths[0])
}

// rewriteValues sets the first byte of some of the values in a database of host a.
func (w *world) rewriteValues(dir string, first byte, chosen func(key []byte) bool) {
	db, err := pebble.Open(w.path("a", dir), &pebble.Options{})
	w.must(err)
	it, err := db.NewIter(nil)
	w.must(err)
	for ok := it.First(); ok; ok = it.Next() {
		if chosen(it.Key()) {
			w.must(db.Set(it.Key(), slices.Concat([]byte{first}, it.Value()[1:]), pebble.NoSync))
		}
	}
	w.must(errors.Join(it.Close(), db.Flush(), db.Close()))
}

func wantWords(t *testing.T, text string, words ...string) {
	t.Helper()
	if slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(text, word) }) {
		t.Errorf("got %q, want %q", text, words)
	}
}

func TestANewerFormatIsRefusedByName(t *testing.T) {
	t.Parallel()
	openHost := func(w *world) error { return w.open("a", host.Config{}) }
	checkBackup := func(w *world) error {
		_, err := backup.Check(w.path("backup"))
		return err
	}
	for _, file := range []struct {
		pattern string
		change  func([]byte) []byte
		use     func(*world) error
		words   string
	}{
		{"a/identity", newerIdentity, openHost, "in format 9"},
		{"a/log/manifest", newerLog, openHost, "has format version 9"},
		{"a/log/*.seg", newerLog, openHost, "has format version 9"},
		{"a/cluster.map", replacing("RHMAP\x01", "RHMAP\x09"), openHost, "has format 9"},
		{"backup/manifest.json", replacing(`"format": 1`, `"format": 9`), checkBackup, "has format 9"},
		{"backup/*.dump", replacing("RHKV\x01", "RHKV\x09"), checkBackup, "has format 9"},
	} {
		w, _ := unpack(t, firstFixture)
		name := w.rewrite(file.pattern, file.change)
		wantWords(t, fmt.Sprint(file.use(w)), name, file.words)
	}

	w, _ := unpack(t, firstFixture)
	w.rewriteValues(datadir.Store, '0'+future, func(key []byte) bool { return string(key) == "f" })
	wantWords(t, fmt.Sprint(openHost(w)), datadir.Store, `has format "9"`)

	for _, file := range []struct {
		pattern string
		change  func([]byte) []byte
		words   string
	}{
		{"a/cluster.names", replacing("RHNAMES\x01", "RHNAMES\x09"), "has format 9"},
		{"a/ids/manifest", newerLog, "has format version 9"},
		{"a/ids/*.seg", newerLog, "has format version 9"},
	} {
		w, _ := unpackApplication(t, firstApplication)
		name := w.rewrite(file.pattern, file.change)
		wantWords(t, fmt.Sprint(openHost(w)), name, file.words)
	}

	w, _ = unpackApplication(t, firstApplication)
	w.rewriteValues(stateDir, '0'+future, func(key []byte) bool { return string(key) == "F" })
	wantWords(t, fmt.Sprint(openHost(w)), w.path("a", stateDir), `has format "9"`)

	w.rewrite(applicationBackup, replacing("RHBK\x01", "RHBK\x09"))
	_, err := backup.CheckApplication(w.path(applicationBackup))
	wantWords(t, fmt.Sprint(err), applicationBackup, "has format 9")

	w.rewrite(tenantExport, replacing("RHEX\x01", "RHEX\x09"))
	w.start(host.Config{}, "new")
	wantWords(t, fmt.Sprint(w.importTenant("new", importedID)), "has format 9")
}

func TestANewerHistoryStopsItsReplica(t *testing.T) {
	t.Parallel()
	w, _ := unpackApplication(t, firstApplication)
	w.rewriteValues(stateDir, future, func(key []byte) bool { return key[0] == 'H' && len(key) == 9 })
	w.start(host.Config{}, "a")
	w.await("a replica to refuse its history", func() bool {
		replicas, err := w.hosts["a"].cluster.Host().Replicas(w.ctx)
		w.must(err)
		return slices.ContainsFunc(replicas, func(s shard.Status) bool { return strings.Contains(s.Failure, "history of events has format 9") })
	})
}

func TestANewerMarkStopsItsReplica(t *testing.T) {
	t.Parallel()
	w, _ := unpack(t, firstFixture)
	w.rewriteValues(datadir.Store, future, func(key []byte) bool { return bytes.HasPrefix(key, []byte("s\x00\x00\x00\x00\x00\x00\x00\x01\x01")) })
	w.start(host.Config{}, "a")
	replicas, err := w.hosts["a"].cluster.Host().Replicas(w.ctx)
	w.must(err)
	wantWords(t, replicas[0].Failure, "shard 1", "mark of version 9")
	if replicas[1].Failure != "" {
		t.Errorf("another replica stopped: %s", replicas[1].Failure)
	}
}
