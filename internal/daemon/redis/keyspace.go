package redis

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/rafthost/raft-host/kv/ops"
)

const (
	// maxListBytes bounds the keys in one reply of KEYS or SCAN.
	maxListBytes = 64 << 20
	// wholeStoreTimeout bounds a command that reads every key.
	wholeStoreTimeout = time.Minute
	defaultScanCount  = 10
)

// A slotRange includes both its ends.
type slotRange struct{ first, last int }

// scope returns the slots that KEYS, SCAN and DBSIZE cover. Clients that are
// redirected ask every host and add up the answers, so there it is the host's own.
func (c *conn) scope() ([]slotRange, error) {
	if !c.Redirect {
		return []slotRange{{0, ops.Slots - 1}}, nil
	}
	t, err := c.topology()
	if err != nil {
		return nil, err
	}
	return t.self.slots, nil
}

// walking makes the runner of a command that walks through keys. Few of those run at
// once, and one is dropped when its client leaves.
func walking(walk func(c *conn, ctx context.Context, args [][]byte) error) runner {
	return func(c *conn, args [][]byte) error {
		ctx, cancel := context.WithTimeout(c.life, wholeStoreTimeout)
		defer cancel()
		ctx, stop := c.untilClientLeaves(ctx)
		defer stop()
		return c.client.List(ctx, func() error { return walk(c, ctx, args) })
	}
}

func (c *conn) dbSize(ctx context.Context, _ [][]byte) error {
	scope, err := c.scope()
	if err != nil {
		return err
	}
	var total int64
	for _, r := range scope {
		n, err := c.Store.CountSlots(ctx, r.first, r.last-r.first+1)
		if err != nil {
			return err
		}
		total += n
	}
	c.w.integer(total)
	return nil
}

func (c *conn) flushAll(args [][]byte) error {
	if len(args) > 2 || len(args) == 2 && !is(args[1], "SYNC") && !is(args[1], "ASYNC") {
		return errSyntax
	}
	ctx, cancel := c.request()
	defer cancel()
	if err := c.Store.Flush(ctx); err != nil {
		return err
	}
	c.w.ok()
	return nil
}

// A listing collects the keys that match a pattern.
type listing struct {
	pattern           []byte
	keys              writer
	matched, examined int
	// charged is for the keys, and for their copy in the reply.
	charged int
}

func (c *conn) listPrefix(ctx context.Context, l *listing, slots slotRange, prefix []byte) error {
	scan := ops.Scan{
		Prefix: prefix, Bare: true, Limit: ops.MaxPageEntries,
		FirstSlot: slots.first, SlotCount: slots.last - slots.first + 1,
	}
	for {
		page, err := c.Store.Scan(ctx, scan)
		if err != nil {
			return err
		}
		for _, e := range page.Entries {
			if err := ctx.Err(); err != nil { // a long pattern on a long key is slow
				return err
			}
			if l.examined++; matches(l.pattern, e.Key) {
				l.matched++
				l.keys.bulk(e.Key)
			}
		}
		if size := len(l.keys.buf); size > maxListBytes {
			return replyError(fmt.Sprintf("ERR the keys are over the limit of %d MiB for a reply: use SCAN, with a narrower pattern if need be", maxListBytes>>20))
		} else if !c.client.Take(2*size - l.charged) {
			return errOverBudget
		}
		l.charged = 2 * len(l.keys.buf)
		if scan.From = page.Next; len(page.Next) == 0 {
			return nil
		}
	}
}

func (l *listing) write(w *writer) {
	w.array(l.matched)
	w.buf = append(w.buf, l.keys.buf...)
}

func (c *conn) listKeys(ctx context.Context, args [][]byte) error {
	scope, err := c.scope()
	if err != nil {
		return err
	}
	l := listing{pattern: args[1]}
	defer func() { c.client.Give(l.charged) }()
	for _, r := range scope {
		if err := c.list(ctx, &l, r); err != nil {
			return err
		}
	}
	l.write(&c.w)
	return nil
}

type scanOptions struct {
	pattern []byte
	count   int64
	// otherType is set when TYPE names a type that no key has.
	otherType bool
}

func parseScanOptions(words [][]byte) (scanOptions, error) {
	o := scanOptions{pattern: []byte("*"), count: defaultScanCount}
	for ; len(words) > 0; words = words[2:] {
		switch {
		case len(words) == 1:
			return o, errSyntax
		case is(words[0], "MATCH"):
			o.pattern = words[1]
		case is(words[0], "TYPE"):
			o.otherType = !is(words[1], "string")
		case is(words[0], "COUNT"):
			var ok bool
			if o.count, ok = parseInt(words[1]); !ok {
				return o, errNotInteger
			} else if o.count < 1 {
				return o, errSyntax
			}
		default:
			return o, errSyntax
		}
	}
	return o, nil
}

// scan returns whole slots, and its cursor is the next slot. Clients take a cursor
// for a number, so it cannot be a key, and this one is good on any host for ever.
func (c *conn) scan(ctx context.Context, args [][]byte) error {
	cursor, err := strconv.ParseUint(string(args[1]), 10, 64)
	if err != nil {
		return replyError("ERR invalid cursor")
	}
	o, err := parseScanOptions(args[2:])
	if err != nil {
		return err
	}
	l, next := listing{pattern: o.pattern}, 0
	defer func() { c.client.Give(l.charged) }()
	if !o.otherType && cursor < ops.Slots {
		if next, err = c.scanFrom(ctx, &l, int(cursor), int(min(o.count, ops.MaxPageEntries))); err != nil {
			return err
		}
	}
	c.w.array(2)
	c.w.strings(strconv.Itoa(next))
	l.write(&c.w)
	return nil
}

// scanFrom reads ever wider runs of slots, so that a sparse store takes few rounds.
func (c *conn) scanFrom(ctx context.Context, l *listing, slot, count int) (next int, err error) {
	scope, err := c.scope()
	if err != nil {
		return 0, err
	}
	width := 1
	for _, r := range scope {
		for slot = max(slot, r.first); slot <= r.last; width = min(4*width, ops.Slots) {
			if l.examined >= count {
				return slot, nil
			}
			last := min(slot+width-1, r.last)
			if err := c.list(ctx, l, slotRange{slot, last}); err != nil {
				return 0, err
			}
			slot = last + 1
		}
	}
	return 0, nil
}
