package replica

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// A markStore is a state machine on disk that stores only its marks. The result of a
// command is its index.
type markStore struct {
	shard.Durable
	marks    map[uint32][]byte
	ran      int
	restored []byte
}

func (s *markStore) Apply(commands []shard.Command) error {
	for i := range commands {
		commands[i].Result = fmt.Append(nil, commands[i].Index)
	}
	s.ran += len(commands)
	return nil
}

func (s *markStore) Commit(m shard.Mark) error {
	s.marks[m.Slot] = bytes.Clone(m.Data)
	return nil
}

func (s *markStore) Marks() ([][]byte, error) { return slices.Collect(maps.Values(s.marks)), nil }

func (s *markStore) Restore(r io.Reader) (err error) {
	s.restored, err = io.ReadAll(r)
	return err
}

func newMarkStore() *markStore { return &markStore{marks: map[uint32][]byte{}} }

// start opens a machine on the store, as a restart does, and returns its applied index.
func (s *markStore) start(t *testing.T, host shard.HostID, self raft.ReplicaID) (*Machine, uint64, error) {
	t.Helper()
	shared := &Shared{
		Host: host, Context: t.Context(), FS: memfs.New(), ImageDir: ".",
		Factories: map[string]shard.Factory{"marks": func(shard.Info) (shard.StateMachine, error) { return s, nil }},
	}
	m := newMachine(shared, nil, 1, self, codec.ShardSpec{Kind: "marks", MaxClients: 64, MaxResultBytes: 1 << 20})
	m.monitor = new(callMonitor)
	if err := m.open(); err != nil {
		t.Fatal(err)
	}
	index, err := m.loadMarks()
	return m, index, err
}

// write applies and commits an entry of one command, and returns its result.
func (m *Machine) write(t *testing.T, index uint64, id shard.RequestID) string {
	t.Helper()
	var s Applier
	e := raft.Entry{Index: index, Term: 1, Kind: raft.EntryCommands, Data: codec.AppendCommands(nil, int64(index), []codec.Command{{ID: id}})}
	if err := m.apply(&e, make([]codec.Caller, 1), &s); err != nil {
		t.Fatal(err)
	}
	m.commit(&s)
	return string(s.replies[0].Data)
}

// Slots are used again and never deleted, so a restart meets marks that are left over.
func TestARestartAfterAnyCommitHasItsIndexAndItsResults(t *testing.T) {
	store, random := newMarkStore(), rand.New(rand.NewPCG(1, 2))
	m, _, _ := store.start(t, 1, 1)
	last, results, leftOver := map[uint64]shard.RequestID{}, map[uint64]string{}, false
	for index := uint64(1); index <= 400; index++ {
		client := 1 + random.Uint64N(20)
		id, retry := last[client], last[client].Seq > 0 && random.IntN(3) == 0
		if !retry {
			id = shard.RequestID{Client: client, Seq: id.Seq + 1, Floor: id.Seq + 1}
			last[client], results[client] = id, fmt.Sprint(index)
		}
		ran := store.ran
		if got := m.write(t, index, id); got != results[client] || retry != (store.ran == ran) {
			t.Fatalf("entry %d, a retry: %v, gave %q and ran %d times; want %q", index, retry, got, store.ran-ran, results[client])
		}
		restarted, applied, err := store.start(t, 1, 1)
		if err != nil || applied != index || !bytes.Equal(restarted.table.Append(nil), m.table.Append(nil)) {
			t.Fatalf("a restart after entry %d is at %d, or has other results: %v", index, applied, err)
		}
		if leftOver = leftOver || int(restarted.marks.next) < len(store.marks); random.IntN(5) == 0 {
			m = restarted
		}
	}
	if !leftOver {
		t.Error("no restart met a mark that was left over")
	}
}

func TestMarksThatAreLostOrAnothersAreRefused(t *testing.T) {
	store := newMarkStore()
	m, _, _ := store.start(t, 1, 1)
	for index := uint64(1); m.marks.next < 3; index++ {
		m.write(t, index, shard.RequestID{Client: index, Seq: 1})
	}
	refuses := func(want string, host shard.HostID, self raft.ReplicaID) {
		t.Helper()
		if _, _, err := store.start(t, host, self); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	refuses("another host or replica", 2, 1)
	refuses("another host or replica", 1, 2)
	delete(store.marks, 1)
	refuses("lost its mark in slot 1", 1, 1)
	delete(store.marks, 0)
	refuses("lost its mark in slot 0", 1, 1)
}

func TestASnapshotReplacesTheMarksAndADamagedOneIsNeverRestored(t *testing.T) {
	source, _, _ := newMarkStore().start(t, 2, 2)
	id := shard.RequestID{Client: 99, Seq: 1}
	source.write(t, 50, id)
	data := append(codec.AppendSized(nil, source.table.Append(nil)), "state"...)

	store := newMarkStore()
	m, _, _ := store.start(t, 1, 1)
	for index := uint64(1); m.marks.next < 3; index++ {
		m.write(t, index, shard.RequestID{Client: index, Seq: 1})
	}
	spool := func(data []byte) codec.Image {
		image, err := m.shared.SpoolImage(1, bytes.NewReader(data))
		if err != nil {
			t.Fatal(err)
		}
		return image
	}
	whole := codec.Snapshot{Meta: raft.SnapshotMeta{Position: raft.Position{Index: 50, Term: 1}, Config: &raft.Config{}}, Image: spool(data)}
	for _, other := range [][]byte{data[:len(data)-1], bytes.Replace(data, []byte("state"), []byte("stale"), 1)} {
		damaged := whole
		damaged.Image.File = spool(other).File
		if err := m.load(damaged); err == nil || !strings.Contains(err.Error(), "is damaged") || store.restored != nil {
			t.Fatalf("got %v, and restored %q", err, store.restored)
		}
	}

	loadErr := m.load(whole)
	m, applied, err := store.start(t, 1, 1)
	if err := errors.Join(loadErr, err); err != nil || applied != 50 || string(store.restored) != "state" {
		t.Fatalf("restored %q at %d: %v", store.restored, applied, err)
	}
	if got := m.write(t, 51, id); got != "50" {
		t.Errorf("a retry got %q", got)
	}
}
