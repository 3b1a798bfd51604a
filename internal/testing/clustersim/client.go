package clustersim

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/rafthost/raft-host/internal/testing/swarm"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

const (
	keyPrefix = "k/"
	maxTTL    = 4 * time.Second
)

// keys are those that the clients use, in order. They are few, so that calls meet.
var keys = func() (all []string) {
	for _, group := range "abc" {
		for _, member := range "wxyz" {
			all = append(all, fmt.Sprintf("%s%c%c", keyPrefix, group, member))
		}
	}
	return all
}()

// filler does not compress, so values take their size on disk.
var filler = func() string {
	b := make([]byte, 32<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // it never fails
	return string(b)
}()

// A client makes one request at a time, each through any host, and records it.
type client struct {
	*world
	r        *rand.Rand
	id       shard.RequestID
	versions map[string]uint64 // the last that it saw
}

func newClient(w *world, i int) *client {
	return &client{world: w, r: w.source(uint64(2 + i)), id: shard.RequestID{Client: uint64(1 + i)}, versions: map[string]uint64{}}
}

func (c *client) run() {
	for sleep(c.storm, upTo(c.r, 4*c.requestGap)) {
		p := c.anyProcess(c.r)
		if p == nil {
			continue
		}
		switch n := c.r.IntN(100); {
		case n < 2:
			c.erase(p)
		case n < 12:
			_, _ = c.scan(p, c.anyScan()) // a read that fails says nothing
		case n < 35:
			_ = c.get(p, swarm.Pick(c.r, keys...))
		case n < 55:
			c.writePair(p)
		default:
			c.write(p, swarm.Pick(c.r, keys...))
		}
	}
}

func (c *client) context(p *process) (context.Context, context.CancelFunc) {
	return p.within(c.running, swarm.Pick(c.r, 300*time.Millisecond, time.Second, 2*time.Second))
}

func (c *client) do(p *process, txn ops.Txn) (ops.Result, error) {
	ctx, cancel := c.context(p)
	defer cancel()
	outcome, err := p.store.Do(ctx, txn)
	if err != nil {
		return ops.Result{}, err
	}
	return outcome.Results[0], nil
}

func (c *client) get(p *process, key string) error {
	began := c.history.now()
	consistency := swarm.Pick(c.r, ops.Linearizable, ops.Linearizable, ops.Ordered)
	r, err := c.do(p, ops.Txn{Ops: []ops.Op{{Kind: ops.Get, Key: []byte(key)}}, Consistency: consistency})
	if err == nil {
		c.record(key, call{kind: callRead, hasValue: true, got: string(r.Value)}, began, r)
	}
	return err
}

func (c *client) record(key string, done call, began moment, r ops.Result) {
	done.found, done.hasVersion, done.version, done.expires = r.Found, true, r.Version, r.Expires
	c.history.add(key, done, began, true)
	c.versions[key] = r.Version
}

// anyWrite returns a write whose value no other has.
func (c *client) anyWrite(key string) (call, ops.Txn) {
	c.id.Seq++
	c.id.Floor = c.id.Seq
	w := call{
		kind:  swarm.Pick(c.r, callPut, callPut, callPut, callGuarded, callGuarded, callAppend, callAppend, callAppend, callExpire, callDelete),
		value: fmt.Sprintf("%d.%d;", c.id.Client, c.id.Seq),
	}
	op, guards := ops.Op{Kind: ops.Put, Key: []byte(key)}, []ops.Guard(nil)
	switch w.kind {
	case callGuarded:
		w.guard = c.versions[key]
		guards = []ops.Guard{{Key: op.Key, N: w.guard}}
	case callAppend:
		op.Kind = ops.Append
	case callExpire:
		op.Kind, w.value = ops.Expire, ""
	case callDelete:
		op.Kind, w.value = ops.Delete, ""
	default:
		w.value += filler[:c.r.IntN(c.valueBytes+1)]
	}
	if op.Kind == ops.Expire || op.Kind == ops.Put && c.r.IntN(4) == 0 {
		op.Expiry = ops.After(time.Millisecond + upTo(c.r, maxTTL-time.Millisecond))
		w.ttl = op.Expiry.Millis
	}
	op.Value = []byte(w.value)
	return w, ops.Txn{Guards: guards, Ops: []ops.Op{op}}
}

// write makes half of its writes under an ID, and retries those through other hosts.
func (c *client) write(p *process, key string) {
	w, txn := c.anyWrite(key)
	attempts := swarm.Pick(c.r, 1, 4)
	if attempts > 1 {
		txn.ID = c.id
	}
	began, unknown := c.history.now(), false
	for ; attempts > 0 && p != nil; attempts, p = attempts-1, c.anyProcess(c.r) {
		r, err := c.do(p, txn)
		switch {
		case err == nil:
			c.record(key, w, began, r)
		case errors.Is(err, ops.ErrGuard):
			w.refused = true
			c.history.add(key, w, began, true)
		default:
			if unknown = unknown || errors.Is(err, shard.ErrOutcomeUnknown); errors.Is(err, ops.ErrLowDisk) {
				c.reach(lowDiskRefusal)
			}
			continue
		}
		if unknown {
			c.reach(writeRetried)
		}
		return
	}
	// A write that is said not to have happened is left out, so no read may show it.
	if unknown {
		c.reach(writeUnknown)
		c.history.add(key, w, began, false)
	}
}

// writePair writes two keys in one transaction, which for each key must look like a write of its own.
func (c *client) writePair(p *process) {
	var txn ops.Txn
	var calls []call
	for _, i := range c.r.Perm(len(keys))[:2] {
		if w, one := c.anyWrite(keys[i]); w.kind != callGuarded {
			txn.Ops, calls = append(txn.Ops, one.Ops...), append(calls, w)
		}
	}
	ctx, cancel := c.context(p)
	defer cancel()
	began := c.history.now()
	outcome, err := p.store.Do(ctx, txn)
	for i, w := range calls {
		if key := string(txn.Ops[i].Key); err == nil {
			c.record(key, w, began, outcome.Results[i])
		} else if errors.Is(err, shard.ErrOutcomeUnknown) {
			c.history.add(key, w, began, false)
		}
	}
}

// erase deletes the keys with a prefix, or flushes the store unless it has others that must stay.
func (c *client) erase(p *process) {
	ctx, cancel := c.context(p)
	defer cancel()
	began, prefix := c.history.now(), swarm.Pick(c.r, keys...)[:len(keyPrefix)+1]
	var err error
	if c.ballastBytes == 0 && !c.transactions && c.r.IntN(3) == 0 {
		prefix, err = "", p.store.Flush(ctx)
	} else {
		_, err = p.store.DeleteRange(ctx, ops.Range{Prefix: []byte(prefix)})
	}
	for _, key := range keys {
		if strings.HasPrefix(key, prefix) && (err == nil || errors.Is(err, shard.ErrOutcomeUnknown)) {
			c.history.add(key, call{kind: callErase}, began, err == nil)
		}
	}
}

func (c *client) anyScan() ops.Scan {
	bound := func() []byte { return []byte(swarm.Pick(c.r, "", "", swarm.Pick(c.r, keys...))) }
	return ops.Scan{
		Prefix: []byte(swarm.Pick(c.r, keys...)[:len(keyPrefix)+c.r.IntN(2)]), From: bound(), End: bound(), Limit: swarm.Pick(c.r, 0, 2, 5),
		Reverse: c.r.IntN(3) == 0, KeysOnly: c.r.IntN(4) == 0, Bare: c.r.IntN(4) == 0,
	}
}

// scan reads all the pages of a scan.
func (c *client) scan(p *process, scan ops.Scan) (entries []ops.Entry, err error) {
	ctx, cancel := c.context(p)
	defer cancel()
	for more := true; more; {
		began := c.history.now()
		page, err := p.store.Scan(ctx, scan)
		if err != nil {
			return nil, err
		}
		c.recordPage(scan, page, began)
		entries, more = append(entries, page.Entries...), scan.Advance(page)
	}
	return entries, nil
}

// recordPage records a read of each key that the page covers, whether it is listed or not.
func (c *client) recordPage(scan ops.Scan, page ops.Page, began moment) {
	covered := scan
	if len(page.Next) > 0 && scan.Reverse {
		covered.From = page.Next
	} else if len(page.Next) > 0 {
		covered.End = page.Next
	}
	rest := slices.DeleteFunc(slices.Clone(page.Entries), func(e ops.Entry) bool { return len(scan.Prefix) == 0 && (isBallast(e) || isOfTransactions(e)) })
	if scan.Reverse {
		slices.Reverse(rest)
	}
	for _, key := range keys {
		if !bytes.HasPrefix([]byte(key), scan.Prefix) || key < string(covered.From) || len(covered.End) > 0 && key >= string(covered.End) {
			continue
		}
		read := call{kind: callRead}
		if len(rest) > 0 && string(rest[0].Key) == key {
			e := rest[0]
			read.found, read.got, read.version, read.expires = true, string(e.Value), e.Version, e.Expires
			read.hasValue, read.hasVersion, rest = !scan.Bare && !scan.KeysOnly, !scan.Bare, rest[1:]
		}
		c.history.add(key, read, began, true)
	}
	if len(rest) > 0 {
		c.failf("scans: %+v lists %q out of order or out of range", scan, rest[0].Key)
	}
}
