package main

import (
	"bytes"
	"encoding/binary"
	"io"
	"sync"
	"sync/atomic"

	"github.com/rafthost/raft-host/shard"
)

// A count is the whole state of one replica, in every system: how many commands
// it has applied. Commands have no result.
type count struct{ atomic.Uint64 }

func (c *count) bytes() []byte { return binary.BigEndian.AppendUint64(nil, c.Load()) }

func (c *count) restore(r io.Reader) error {
	var n uint64
	if err := binary.Read(r, binary.BigEndian, &n); err != nil {
		return err
	}
	c.Store(n)
	_, err := io.Copy(io.Discard, r)
	return err
}

// A tally holds the counts of one host.
type tally struct {
	mu     sync.Mutex
	counts []*count
}

func (t *tally) add() *count {
	t.mu.Lock()
	defer t.mu.Unlock()
	c := new(count)
	t.counts = append(t.counts, c)
	return c
}

func (t *tally) total() (n uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range t.counts {
		n += c.Load()
	}
	return n
}

// tallies are those of a cluster's hosts.
type tallies []tally

func (t tallies) applied() (totals []uint64) {
	for i := range t {
		totals = append(totals, t[i].total())
	}
	return totals
}

// counter is a count as raft-host's state machine.
type counter struct{ *count }

func (c counter) Apply(commands []shard.Command) error {
	c.Add(uint64(len(commands)))
	return nil
}

func (c counter) Query([]byte) ([]byte, error) { return c.bytes(), nil }

func (c counter) Snapshot() (shard.Snapshot, error) { return frozen{bytes.NewReader(c.bytes())}, nil }

func (c counter) Restore(r io.Reader) error { return c.restore(r) }

type frozen struct{ io.WriterTo }

func (frozen) Close() error { return nil }
