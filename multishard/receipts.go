package multishard

import (
	"cmp"
	"slices"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
)

// These bounds are part of the replicated rules.
const maxClients, maxReceiptBytes = 4096, 16 << 20

// receipts are the outcomes of the recent transactions that had their first part here and whose
// callers may retry. They follow the rules of the host's own table of results, which cannot serve:
// it would record the first attempt's vote, and not the outcome.
type receipts struct {
	clients      map[uint64]*client
	receiptBytes int
	// watermark is the last index at which any evicted client had a receipt.
	watermark uint64
}

type client struct {
	// receipts are in the order of their sequence numbers. floor and index are the highest of theirs.
	receipts     []receipt
	floor, index uint64
}

type receipt struct {
	seq, floor, index uint64
	// results is nil if they were too large.
	results []txnfmt.Result
}

func (r *receipt) size() int { return 64 + txnfmt.SizeOf(r.results) }

// A request is what all the retries of a caller have in common.
type request struct{ client, seq uint64 }

func requestOf(c txnfmt.Caller) request { return request{c.Client, c.Seq} }

func (c *client) find(seq uint64) (int, bool) {
	return slices.BinarySearchFunc(c.receipts, seq, func(r receipt, seq uint64) int { return cmp.Compare(r.seq, seq) })
}

func (t *receipts) receiptOf(q request) *receipt {
	if c := t.clients[q.client]; c != nil {
		if i, ok := c.find(q.seq); ok {
			return &c.receipts[i]
		}
	}
	return nil
}

// recall returns the reply to a request that has ended before, or that may have.
func (t *receipts) recall(caller txnfmt.Caller, index uint64) (_ txnfmt.Reply, ended bool) {
	if caller.Client == 0 {
		return txnfmt.Reply{}, false
	}
	if r := t.receiptOf(requestOf(caller)); r != nil {
		return txnfmt.Reply{Status: txnfmt.Repeated, Results: r.results}, true
	}
	c := t.clients[caller.Client]
	return txnfmt.Reply{Status: txnfmt.Expired, Number: index}, caller.Since < t.watermark || c != nil && caller.Seq < c.floor
}

func (t *receipts) add(id uint64, r receipt) *client {
	c := t.clients[id]
	if c == nil {
		if c = new(client); t.clients == nil {
			t.clients = map[uint64]*client{}
		}
		t.clients[id] = c
	}
	if i, found := c.find(r.seq); !found {
		c.receipts, c.floor, c.index = slices.Insert(c.receipts, i, r), max(c.floor, r.floor), max(c.index, r.index)
		t.receiptBytes += r.size()
	}
	return c
}

// remember records an outcome, and forgets those that are no longer awaited or have no room.
func (p *Participant) remember(caller txnfmt.Caller, results []txnfmt.Result, index uint64) {
	if caller.Client == 0 {
		return
	}
	floor := min(caller.Floor, caller.Seq)
	c := p.add(caller.Client, receipt{caller.Seq, floor, index, cloneResults(results)})
	p.unsaved.note(receiptName(requestOf(caller)))
	n, _ := c.find(floor)
	p.forget(caller.Client, n)
	for len(p.clients) > maxClients || p.receiptBytes > maxReceiptBytes {
		id := p.quietest()
		p.watermark = max(p.watermark, p.clients[id].index)
		p.forget(id, len(p.clients[id].receipts))
		delete(p.clients, id)
		p.unsaved.note(headName)
	}
}

// forget drops a client's first n receipts.
func (p *Participant) forget(id uint64, n int) {
	c := p.clients[id]
	for _, r := range c.receipts[:n] {
		p.receiptBytes -= r.size()
		p.unsaved.note(receiptName(request{id, r.seq}))
	}
	c.receipts = slices.Delete(c.receipts, 0, n)
}

func (t *receipts) quietest() (id uint64) {
	var index uint64
	for other, c := range t.clients {
		if id == 0 || c.index < index || c.index == index && other < id {
			id, index = other, c.index
		}
	}
	return id
}

// copyReceipts gives a split's child all the receipts, which do not say what keys they were for.
func (p *Participant) copyReceipts(child *Participant) {
	child.watermark = p.watermark
	for id, c := range p.clients {
		for _, r := range c.receipts {
			child.add(id, r)
			child.unsaved.note(receiptName(request{id, r.seq}))
		}
	}
}
