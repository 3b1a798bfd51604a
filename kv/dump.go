package kv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// A dump, and each part of one, has the format of a snapshot.

const (
	// partBytes is where a dump is cut into parts. One pair may be larger.
	partBytes = 256 << 10
	// versionGap is how far past a dump's last version a shard that loads it goes
	// on. The dump's source gives out more versions afterwards, and clients may
	// still hold those.
	versionGap = 1 << 40
	// maxDumpVersion leaves room for that, and for the tokens of [ops.Watch].
	maxDumpVersion = 1 << 62
	dumpPause      = 10 * time.Millisecond
)

// Dump writes a shard as of one log index, which it returns, while the shard goes
// on serving. The dump has every write that was acknowledged before the call. If
// this host has no replica, the error is [shard.ErrNotFound].
func (s *Store) Dump(ctx context.Context, id shard.ID, w io.Writer) (index uint64, err error) {
	var barrier *host.Pending
	for {
		if _, held := s.db.slotOwners.of(id); !held {
			return 0, fmt.Errorf("%w: this host has no replica of shard %d", shard.ErrNotFound, id)
		}
		if barrier == nil {
			if s.host.Level() >= acrossLevel {
				if _, _, err := s.progressOf(ctx, id, span{}, true); err != nil {
					return 0, err
				}
			}
			barrier = s.host.Shard(id).Submit(ctx, []byte{typeTick})
			if _, err := barrier.Wait(); err != nil {
				return 0, err
			}
		}
		if index, err = s.db.dump(id, barrier.Index(), w); index != 0 || err != nil {
			return index, err
		}
		if !backoff.Sleep(ctx, dumpPause) {
			return 0, ctx.Err()
		}
	}
}

// dump writes nothing, and returns zero, until the replica has reached an index.
func (db *DB) dump(id shard.ID, least uint64, w io.Writer) (index uint64, err error) {
	view := db.pebble.NewSnapshot()
	defer func() { err = errors.Join(err, view.Close(), db.Err()) }()
	c, err := readCommit(view, id)
	if err != nil || c.index < least {
		return 0, err
	}
	_, err = (&snapshot{Snapshot: view, state: c.shardState}).WriteTo(w)
	return c.index, err
}

// DumpInfo describes a dump.
type DumpInfo struct {
	// FirstSlot and LastSlot are those that it covers.
	FirstSlot, LastSlot int
	// Keys is how many it holds.
	Keys int64
}

// ReadDump checks a dump to its end, in bounded memory. Unless use is nil, it
// passes it the dump in parts for [Store.Load], each with its number of keys. The
// parts are use's to keep.
func ReadDump(r io.Reader, use func(part []byte, keys int) error) (DumpInfo, error) {
	d, err := openDump(r)
	if err != nil {
		return DumpInfo{}, err
	}
	info, part := DumpInfo{FirstSlot: d.state.first, LastSlot: d.state.last}, dumpPart{state: d.state}
	for {
		if err := d.next(); err != nil {
			return info, err
		}
		if len(d.Key) == 0 {
			break
		}
		if d.Key[0] == prefixData {
			info.Keys++
		}
		if use == nil {
			continue
		}
		if len(part.pairs) > 0 && len(part.pairs)+len(d.Key)+len(d.Value) > partBytes {
			if err := part.flush(use); err != nil {
				return info, err
			}
		}
		part.add(d.Key, d.Value)
	}
	if use == nil {
		return info, nil
	}
	// The last part reaches every shard, to raise the versions of those that got no key.
	part.state.span = d.state.span
	return info, part.flush(use)
}

// A dumpPart spans only its own pairs' slots, so that it is loaded by few shards.
type dumpPart struct {
	state shardState
	pairs []byte
	keys  int
}

func (p *dumpPart) add(key, value []byte) {
	slot := slotOf(key)
	if len(p.pairs) == 0 {
		p.state.first, p.state.last = slot, slot
	}
	p.state.first, p.state.last = min(p.state.first, slot), max(p.state.last, slot)
	p.pairs = appendBytes(appendBytes(p.pairs, key), value)
	if key[0] == prefixData {
		p.keys++
	}
}

func (p *dumpPart) flush(use func(part []byte, keys int) error) error {
	head := appendBytes(appendBytes(nil, []byte(snapshotMagic)), p.state.appendTo(nil))
	part, keys := slices.Concat(head, p.pairs, []byte{0, 0}), p.keys
	p.pairs, p.keys = p.pairs[:0], 0
	return use(part, keys)
}

// A dumpReader trusts nothing, since what it passes goes into the log.
type dumpReader struct {
	*pebbledb.PairReader
	state    shardState
	previous []byte
}

func openDump(r io.Reader) (*dumpReader, error) {
	d := &dumpReader{PairReader: newPairReader(r)}
	if err := d.Header(snapshotMagic); err != nil {
		return nil, err
	}
	head := newDecoder(d.Value)
	d.state = head.shardState()
	head.require(d.state.version < maxDumpVersion)
	return d, head.finish()
}

// next leaves an empty key at the end.
func (d *dumpReader) next() error {
	if err := d.Next(); err != nil {
		return err
	}
	if len(d.Key) == 0 {
		return d.End()
	}
	value := newDecoder(d.Value)
	version := value.Uint()
	ok := len(d.Key) >= slotKeyBytes && d.state.holds(slotOf(d.Key)) && bytes.Compare(d.Key, d.previous) > 0 &&
		version != 0 && version <= d.state.version
	if ok && d.Key[0] == prefixData {
		ok = value.time() >= 0 && len(value.Unread()) <= ops.MaxValueBytes && ops.Slot(d.Key[slotKeyBytes:]) == slotOf(d.Key)
	} else if ok {
		ok = d.Key[0] == prefixStamp && len(d.Key) == slotKeyBytes+1 && len(value.Unread()) == 0
	}
	value.require(ok)
	d.previous = append(d.previous[:0], d.Key...)
	return value.err()
}

// Load stores a part that [ReadDump] gave, with its keys' versions and expiries,
// in whichever shards own them now. It leaves alone the keys that exist, so it is
// safe to repeat. It is meant for a store that nobody else writes to yet. It ends
// the watches of those shards, and their cursors.
func (s *Store) Load(ctx context.Context, part []byte) error {
	if len(part) >= shard.MaxCommandBytes {
		return fmt.Errorf("%w: a part of a dump has %d bytes, and the limit is 9 MiB", ops.ErrTxnTooLarge, len(part))
	}
	type pair struct{ slot, start int }
	var pairs []pair
	var body []byte
	d, err := openDump(bytes.NewReader(part))
	for err == nil {
		if err = d.next(); err != nil || len(d.Key) == 0 {
			break
		}
		pairs = append(pairs, pair{slotOf(d.Key), len(body)})
		body = appendBytes(appendBytes(body, d.Key), d.Value)
	}
	if err != nil {
		return fmt.Errorf("%w: not a part of a dump: %w", ops.ErrInvalid, err)
	}
	pairs = append(pairs, pair{start: len(body)})
	return s.each(ctx, d.state.span, func(ctx context.Context, id shard.ID, slots span) error {
		command := appendNumbers(slots.appendTo([]byte{typeLoad}), d.state.version+versionGap)
		for i, p := range pairs[:len(pairs)-1] {
			if slots.holds(p.slot) {
				command = append(command, body[p.start:pairs[i+1].start]...)
			}
		}
		_, err := replyOf(s.host.Shard(id).Write(ctx, command))
		return err
	})
}

func (m *machine) load(d *decoder) ([]byte, error) {
	part, version := d.span(), d.Uint()
	if d.err() != nil || !m.covers(part) {
		return []byte{statusWrongRange}, d.err()
	}
	for pairs := *d; m.hasLocks() && pairs.More(); pairs.Bytes() {
		key := pairs.Bytes()
		if len(key) >= slotKeyBytes && key[0] == prefixData && m.participant.Blocks(multishard.Lock{Key: string(key[slotKeyBytes:]), Write: true}) {
			return m.lockedWrite(0), nil
		}
	}
	m.version = max(m.version, version)
	if m.history != nil {
		m.history.Stop()
	}
	for d.More() {
		key, value := d.Bytes(), d.Bytes()
		if !d.require(len(key) >= slotKeyBytes) {
			break
		}
		// Replicas drop expired keys at different times, so those count as absent.
		var exists bool
		var err error
		if key[0] == prefixData {
			err = m.getRecord(key, func(r record) { exists = !r.expiredBy(m.clock) })
		} else {
			err = m.get(key, func([]byte) error { exists = true; return nil })
		}
		if err == nil && !exists {
			delete(m.large, string(key))
			err = m.restorePair(key, value)
		}
		if err != nil {
			return nil, err
		}
	}
	return []byte{statusOK}, d.err()
}
