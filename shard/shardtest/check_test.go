package shardtest_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/shard/shardtest"
)

// tally counts words, with at most one fault.
type tally struct {
	fault  string
	counts map[string]int
	kept   [][]byte
	buffer []byte
	total  int
}

func (m *tally) Apply(commands []shard.Command) error {
	for i, c := range commands {
		word := string(c.Data)
		m.counts[word]++
		m.total++
		n := m.counts[word]
		switch m.fault {
		case "random result":
			n = rand.Int()
		case "random state":
			m.counts["noise"] = rand.Int()
		case "depends on the batch":
			m.counts["batch"] = len(commands)
		case "state outside the snapshot":
			n = m.total
		case "changes the command":
			c.Data[0]++
		case "keeps the command":
			m.kept = append(m.kept, c.Data)
			m.counts["first"] = int(m.kept[0][0])
		case "panics":
			panic("boom")
		}
		commands[i].Result = fmt.Append(nil, n)
	}
	return nil
}

func (m *tally) Query(word []byte) ([]byte, error) {
	switch m.fault {
	case "query writes":
		m.counts["reads"]++
	case "reuses an answer":
		m.buffer = fmt.Appendf(m.buffer[:0], "%04d", m.counts[string(word)])
		return m.buffer, nil
	}
	return fmt.Append(nil, m.counts[string(word)]), nil
}

type view func() []byte

func (v view) WriteTo(w io.Writer) (int64, error) { return bytes.NewReader(v()).WriteTo(w) }
func (view) Close() error                         { return nil }

func (m *tally) Snapshot() (shard.Snapshot, error) {
	counts := m.counts
	if m.fault != "live view" {
		counts = maps.Clone(counts)
	}
	return view(func() []byte {
		if m.fault == "map order" {
			return fmt.Append(nil, slices.Collect(maps.Keys(counts)))
		}
		data, _ := json.Marshal(counts)
		return data
	}), nil
}

func (m *tally) Restore(r io.Reader) error {
	if m.fault != "restore merges" {
		m.counts = map[string]int{}
	}
	return json.NewDecoder(r).Decode(&m.counts)
}

type stored struct {
	counts map[string]int
	marks  map[uint32][]byte
}

func (s stored) clone() stored { return stored{maps.Clone(s.counts), maps.Clone(s.marks)} }

// A disk loses what is not synced at a power cut.
type disk struct {
	mu             sync.Mutex
	cached, synced stored
}

func empty() stored { return stored{map[string]int{}, map[uint32][]byte{}} }

type durableTally struct {
	*tally
	disk *disk
}

func (m durableTally) Commit(mark shard.Mark) error {
	m.disk.mu.Lock()
	defer m.disk.mu.Unlock()
	m.disk.cached.counts = maps.Clone(m.counts)
	switch m.fault {
	case "one slot":
		mark.Slot = 0
	case "marks outrun the state":
		m.disk.synced.marks[mark.Slot] = bytes.Clone(mark.Data)
	}
	if m.fault != "keeps the mark" {
		mark.Data = bytes.Clone(mark.Data)
	}
	m.disk.cached.marks[mark.Slot] = mark.Data
	return nil
}

func (m durableTally) Apply(commands []shard.Command) error {
	err := m.tally.Apply(commands)
	if m.fault == "stores before Commit" {
		m.disk.mu.Lock()
		defer m.disk.mu.Unlock()
		m.disk.cached.counts, m.disk.synced.counts = maps.Clone(m.counts), maps.Clone(m.counts)
	}
	return err
}

func (m durableTally) Marks() ([][]byte, error) {
	return slices.Collect(maps.Values(m.disk.cached.marks)), nil
}

func (m durableTally) Sync(uint64) error {
	m.disk.mu.Lock()
	defer m.disk.mu.Unlock()
	if m.fault != "never syncs" {
		m.disk.synced = m.disk.cached.clone()
	}
	return nil
}

func (m durableTally) Destroy() error {
	if m.disk.cached = empty(); m.fault != "Destroy is not durable" {
		m.disk.synced = empty()
	}
	return nil
}

func word(r *rand.Rand) ([]byte, error) { return []byte{byte('a' + r.IntN(26))}, nil }

func check(fault string, durable bool, seed uint64) error {
	disks := map[string]*disk{}
	return shardtest.Check(shardtest.Config{
		Command: word, Query: word, Seed: seed,
		Open: func(dir string) (shard.StateMachine, error) {
			if disks[dir] == nil {
				disks[dir] = &disk{cached: empty(), synced: empty()}
			}
			m := &tally{fault: fault, counts: maps.Clone(disks[dir].cached.counts)}
			if durable {
				return durableTally{m, disks[dir]}, nil
			}
			return m, nil
		},
		PowerCut: func(dir string) { disks[dir].cached = disks[dir].synced.clone() },
	})
}

func TestSoundMachinesPass(t *testing.T) {
	for seed := range uint64(10) {
		if err := check("", seed%2 == 0, seed); err != nil {
			t.Error(err)
		}
	}
}

func TestEachFaultIsCaught(t *testing.T) {
	for _, c := range []struct {
		fault      string
		durable    bool
		part, want string
	}{
		{"random result", false, "determinism", "the result of"},
		{"random state", false, "determinism", "the state at index"},
		{"depends on the batch", false, "determinism", "the state at index"},
		{"changes the command", false, "determinism", "changed the bytes"},
		{"keeps the command", false, "determinism", "the state at index"},
		{"reuses an answer", false, "determinism", "changed after it was returned"},
		{"panics", false, "first run", "boom"},
		{"query writes", false, "first run", "changed the state"},
		{"map order", false, "first run", "two snapshots of one state differ"},
		{"live view", false, "snapshots", "changed by later commands"},
		{"restore merges", false, "restore", "just after Restore"},
		{"state outside the snapshot", false, "restore", "after a Restore"},
		{"never syncs", true, "durability", "was synced and is lost"},
		{"one slot", true, "durability", "not those of any commit"},
		{"keeps the mark", true, "durability", "not those of any commit"},
		{"stores before Commit", true, "durability", "does not go with the marks"},
		{"marks outrun the state", true, "durability", "does not go with the marks"},
		{"Destroy is not durable", true, "durability", "after Destroy"},
	} {
		err := check(c.fault, c.durable, 1)
		if err == nil || !strings.HasPrefix(err.Error(), "shardtest: "+c.part) || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q in %s", c.fault, err, c.want, c.part)
		}
	}
}
