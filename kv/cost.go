package kv

import (
	"hash/maphash"
	"sync/atomic"

	"github.com/rafthost/raft-host/kv/ops"
)

const (
	// requestCost and partCost are the work of a transaction, and of each of its guards
	// and operations, as the bytes of a value that take about as long.
	requestCost, partCost = 1 << 10, 64
	// hintedBytes is the size from which a value's size is remembered.
	hintedBytes = 32 << 10
)

// A Cost is what a transaction is expected to take.
type Cost struct {
	// Work is about the bytes that it makes each replica read and write.
	Work int
	// Reply is about the bytes of the large values that it returns.
	Reply int
}

// Cost estimates a transaction, for a server that admits work by what it costs. A short
// request can be costly, such as an append to a large value. The estimate goes by the
// sizes of the large values that this host has lately met, so it can be wrong the first
// time that a key is used.
func (s *Store) Cost(txn *ops.Txn) Cost {
	sizes := &s.db.sizes
	c := Cost{Work: requestCost + partCost*(len(txn.Guards)+len(txn.Ops))}
	touched := 0
	for i := range txn.Guards {
		c.Work += len(txn.Guards[i].Key)
		touched += sizes.of(txn.Guards[i].Key)
	}
	for i := range txn.Ops {
		o := &txn.Ops[i]
		c.Work += len(o.Key) + len(o.Value)
		if isBlindPut(o) || o.Kind == ops.Stat && !o.Return && s.db.indexing.enabled() {
			continue
		}
		size := sizes.of(o.Key)
		switch {
		case o.Kind == ops.GetRange && o.N >= 0 && o.End >= o.N:
			c.Reply += int(min(o.End-o.N, int64(size)))
		case o.Kind == ops.Get || o.Kind == ops.GetRange || o.Return:
			c.Reply += size
		}
		switch {
		case o.Kind == ops.Copy:
			size += sizes.of(o.Value)
		case o.Kind == ops.SetRange && o.N < ops.MaxValueBytes:
			size = max(size, int(o.N))
		case (o.Kind == ops.SetBit || o.Kind == ops.ClearBit) && o.N/8 < ops.MaxValueBytes:
			size = max(size, int(o.N/8))
		}
		touched = min(touched+size, maxTouchedBytes)
		c.Reply = min(c.Reply, ops.MaxValueBytes)
	}
	c.Work += touched
	return c
}

// sizeHints remembers the sizes of large values by a hash of their keys. It only guides
// scheduling, and changes no answer, so it may forget a key or be out of date.
type sizeHints struct {
	// table is nil until a large value has been met, so that a store without any pays nothing.
	table atomic.Pointer[sizeTable]
}

type sizeTable struct {
	seed maphash.Seed
	// Each entry is the high bits of a hash, and a size in the low sizeBits.
	entries [1 << 15]atomic.Uint64
}

const (
	sizeBits = 24
	sizeMask = 1<<sizeBits - 1
)

func (t *sizeTable) locate(key []byte) (entry *atomic.Uint64, tag uint64) {
	hash := maphash.Bytes(t.seed, key)
	return &t.entries[hash%uint64(len(t.entries))], hash &^ sizeMask
}

// of returns zero for a key that is not known to be large.
func (h *sizeHints) of(key []byte) int {
	if t := h.table.Load(); t != nil {
		entry, tag := t.locate(key)
		if e := entry.Load(); e&^sizeMask == tag {
			return int(e & sizeMask)
		}
	}
	return 0
}

func (h *sizeHints) note(key []byte, size int) {
	if h.table.Load() == nil {
		if size < hintedBytes {
			return
		}
		h.table.CompareAndSwap(nil, &sizeTable{seed: maphash.MakeSeed()})
	}
	if entry, tag := h.table.Load().locate(key); size >= hintedBytes {
		entry.Store(tag | uint64(size))
	} else if entry.Load()&^sizeMask == tag {
		entry.Store(0)
	}
}

// noteResults is how a host learns of the keys that it has no replica of.
func (h *sizeHints) noteResults(request []byte, results []ops.Result) {
	large := h.table.Load() != nil
	for i := 0; i < len(results) && !large; i++ {
		large = results[i].N >= hintedBytes
	}
	if !large {
		return
	}
	x := newExecution(nil) // for its pooled buffers
	defer x.release()
	d := newDecoder(request[1:])
	d.view()
	if _, err := d.txn(&x.txn); err != nil || len(x.txn.Ops) != len(results) {
		return
	}
	for i := range results {
		switch o, r := &x.txn.Ops[i], &results[i]; {
		case r.Err != 0 || o.Kind == ops.Watch || o.Kind == ops.SetBit || o.Kind == ops.ClearBit: // N is no length
		case o.Kind == ops.Increment:
			h.note(o.Key, 0)
		default:
			h.note(o.Key, int(r.N))
		}
	}
}
