// Package results is the replicated table that makes a retried write take
// effect once.
//
// For each client the table holds the results that the client may still await.
// It is bounded, and evicts the clients that have been quiet longest, in log
// order. A retry from an evicted client would look like a first attempt, so the
// table keeps a watermark: the last index at which any evicted client wrote. A
// write runs only if it was first sent after that.
package results

import (
	"cmp"
	"slices"

	"github.com/rafthost/raft-host/internal/base/inplace"
	"github.com/rafthost/raft-host/internal/base/prefetch"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// A Verdict says what to do with a committed command.
type Verdict uint8

// The verdicts.
const (
	Run        Verdict = iota // it is new
	Repeat                    // it has run: give the saved result
	Expired                   // it may have run, and the result is forgotten
	OutOfOrder                // the write that must come before it has not run
)

// resultOverhead is what a result counts against the bound besides its bytes.
// It is part of the replicated rules, and cannot change.
const resultOverhead = 32

// A Table is one shard's results. The commands of an entry go through it in
// three passes: Admit each, Save the result of each that ran, and then Settle.
type Table struct {
	maxClients, maxBytes uint64

	clients map[uint64]*client
	// oldest and newest are the ends of a list in the order of last writes.
	oldest, newest *client
	bytes          uint64
	watermark      uint64
	// unixMicro is the latest time in the log.
	unixMicro int64
	// appVersion is the highest version of the application in the log.
	appVersion uint32
}

type client struct {
	id           uint64
	older, newer *client
	index        uint64 // the entry of its last write
	floor        uint64 // it awaits nothing below this
	highest      uint64 // the highest sequence number that ran
	results      []result
}

type result struct {
	seq  uint64
	data []byte
}

// New returns an empty table with a shard's bounds.
func New(c codec.ShardSpec) *Table {
	return &Table{maxClients: c.MaxClients, maxBytes: c.MaxResultBytes}
}

// Reset empties the table.
func (t *Table) Reset() { *t = Table{maxClients: t.maxClients, maxBytes: t.maxBytes} }

// WithoutResults returns a table that remembers no client, but goes on from this one's
// time and version of the application.
func (t *Table) WithoutResults() *Table {
	fresh := *t
	fresh.clients, fresh.oldest, fresh.newest, fresh.bytes, fresh.watermark = nil, nil, nil, 0, 0
	return &fresh
}

// Bytes returns about how large the table is.
func (t *Table) Bytes() uint64 { return t.bytes + resultOverhead*uint64(len(t.clients)) }

// Clock takes an entry's time and returns the shard's, which never goes back.
func (t *Table) Clock(unixMicro int64) int64 {
	t.unixMicro = max(t.unixMicro, unixMicro)
	return t.unixMicro
}

// AppVersion takes an entry's version of the application and returns the shard's,
// which never goes back, though a new leader may not yet have heard of the latest.
func (t *Table) AppVersion(version uint32) uint32 {
	t.appVersion = max(t.appVersion, version)
	return t.appVersion
}

func (t *Table) client(id uint64) *client {
	if t.newest != nil && t.newest.id == id {
		return t.newest
	}
	return t.clients[id]
}

func (c *client) find(seq uint64) (int, bool) {
	n := len(c.results)
	if seq > c.highest {
		return n, false
	}
	return slices.BinarySearchFunc(c.results, seq, func(r result, seq uint64) int { return cmp.Compare(r.seq, seq) })
}

// A Slot is where a command's result goes.
type Slot struct {
	client *client
	seq    uint64
	at     int // a guess at the result's place, which later commands may shift
}

func (s Slot) result() *result {
	if r := &s.client.results[s.at]; r.seq == s.seq {
		return r
	}
	at, _ := s.client.find(s.seq)
	return &s.client.results[at]
}

// Result returns the saved result, which the caller must not change.
func (s Slot) Result() []byte { return s.result().data }

// Admit judges a command of the entry at an index. With Run and Repeat comes a
// slot, valid until Settle.
func (t *Table) Admit(cmd *codec.Command, index uint64) (Verdict, Slot) {
	id := &cmd.ID
	c := t.client(id.Client)
	if c != nil {
		if at, ok := c.find(id.Seq); ok {
			return Repeat, Slot{c, id.Seq, at}
		}
	}
	switch {
	case id.Since < t.watermark || c != nil && id.Seq < c.floor:
		return Expired, Slot{}
	case cmd.After != 0 && (c == nil || c.highest < cmd.After):
		return OutOfOrder, Slot{}
	}
	return Run, t.reserve(c, id, index)
}

// reserve makes room for a result. The client is nil if it is new.
func (t *Table) reserve(c *client, id *shard.RequestID, index uint64) Slot {
	if c == nil {
		c = t.add(id.Client)
	} else if c != t.newest {
		t.unlink(c)
		t.link(c)
	}
	at, _ := c.find(id.Seq)
	if at == len(c.results) {
		inplace.Append(&c.results).seq = id.Seq
	} else {
		c.results = slices.Insert(c.results, at, result{seq: id.Seq})
	}
	c.index, c.floor, c.highest = index, max(c.floor, id.Floor), max(c.highest, id.Seq)
	t.bytes += resultOverhead
	return Slot{c, id.Seq, at}
}

// Save keeps the result of a command that ran.
func (t *Table) Save(s Slot, data []byte) {
	s.result().data = data
	t.bytes += uint64(len(data))
}

// Settle ends the entry at an index: it drops the results that are no longer
// awaited, and then evicts clients until the table is within its bounds.
func (t *Table) Settle(index uint64) {
	for c := t.newest; c != nil && c.index == index; c = c.older {
		if n, _ := c.find(c.floor); n > 0 {
			t.forget(c, n)
		}
	}
	for t.oldest != nil && (uint64(len(t.clients)) > t.maxClients || t.bytes > t.maxBytes) {
		c := t.oldest
		t.forget(c, len(c.results))
		t.unlink(c)
		delete(t.clients, c.id)
		t.watermark = max(t.watermark, c.index)
	}
}

// forget drops a client's first n results.
func (t *Table) forget(c *client, n int) {
	for _, r := range c.results[:n] {
		t.bytes -= resultOverhead + uint64(len(r.data))
	}
	if len(c.results) <= 8*n {
		c.results = slices.Delete(c.results, 0, n)
	} else {
		clear(c.results[:n])
		c.results = c.results[n:]
	}
}

func (t *Table) add(id uint64) *client {
	if t.clients == nil {
		t.clients = make(map[uint64]*client)
	}
	c := &client{id: id}
	t.clients[id] = c
	t.link(c)
	return c
}

func (t *Table) link(c *client) {
	c.older, c.newer = t.newest, nil
	if t.newest != nil {
		t.newest.newer = c
	} else {
		t.oldest = c
	}
	t.newest = c
}

func (t *Table) unlink(c *client) {
	if c.older != nil {
		c.older.newer = c.newer
	} else {
		t.oldest = c.newer
	}
	if c.newer != nil {
		c.newer.older = c.older
	} else {
		t.newest = c.older
	}
}

// PrefetchParts asks for the memory of the latest client, who is the likeliest to write next.
func (t *Table) PrefetchParts() { prefetch.Value(t.newest) }

// PrefetchDetails comes after PrefetchParts, and asks for that client's results.
func (t *Table) PrefetchDetails() {
	if c := t.newest; c != nil {
		prefetch.Slice(c.results)
		prefetch.At(c.results, len(c.results))
	}
}
