package kv

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// A Capture is the whole store at one instant. It must be closed.
type Capture struct{ taken *cluster.Capture }

// Capture takes the store as of an instant that is after every write acknowledged before the call.
// Writes are held up for a moment: see [host.Host.Capture]. The cluster must be at level 2, or the
// error is [shard.ErrNeedsUpgrade].
func (s *Store) Capture(ctx context.Context) (Capture, error) {
	taken, err := s.keys.Capture(ctx)
	return Capture{taken}, err
}

// Shards returns the shards in the order of their slots.
func (c Capture) Shards() []shard.ID { return c.taken.Shards }

// Held returns for how long writes were held up.
func (c Capture) Held() time.Duration { return c.taken.Held }

// Close lets go of the shards that have not been dumped.
func (c Capture) Close() { c.taken.Close() }

// Dump is [Store.Dump] as of the instant, and works on any host. A dump has all that the
// transactions which were committed by then do to its keys. Each shard can be dumped once.
func (c Capture) Dump(ctx context.Context, id shard.ID, w io.Writer) (index uint64, err error) {
	_, index = c.taken.Answer(id)
	return index, c.taken.Read(ctx, id, func(r io.Reader) error {
		_, err := pebbledb.WritePairs(w, func(pair func(key, value []byte) error) error {
			return dumpOf(newSnapshotReader(r), c.taken.Committed, pair)
		})
		return err
	})
}

// dumpOf turns a snapshot into a dump.
func dumpOf(in *pebbledb.PairReader, committed func(multishard.Vote) bool, pair func(key, value []byte) error) error {
	if err := in.Header(snapshotMagic); err != nil {
		return err
	}
	head := newDecoder(in.Value)
	state := head.shardState()
	var participant multishard.Participant
	err := in.Next()
	for ; err == nil && len(in.Key) > 0 && in.Key[0] == prefixParticipant; err = in.Next() {
		if err := participant.Load(in.Key[1:], in.Value); err != nil {
			return err
		}
	}
	changed := pairsOfEffects(&participant, committed, &state)
	if err == nil {
		err = pair([]byte(snapshotMagic), state.appendTo(nil))
	}
	put := func(key, value []byte) error {
		if r, _ := decodeRecord(value); value == nil || key[0] == prefixData && r.expiredBy(state.clock) {
			return nil
		}
		return pair(key, value)
	}
	keys := slices.Sorted(maps.Keys(changed))
	for err == nil && (len(keys) > 0 || len(in.Key) > 0) {
		switch {
		case len(in.Key) > 0 && in.Key[0] == prefixHistory:
			err = in.Next()
		case len(keys) > 0 && (len(in.Key) == 0 || keys[0] < string(in.Key)):
			err, keys = put([]byte(keys[0]), changed[keys[0]]), keys[1:]
		case len(keys) > 0 && keys[0] == string(in.Key):
			err = in.Next()
		default:
			if err = put(in.Key, in.Value); err == nil {
				err = in.Next()
			}
		}
	}
	if err != nil {
		return err
	}
	return in.End()
}

// pairsOfEffects returns what committing would store, with nil for what it would delete. It gives
// the state the version of their stamps.
func pairsOfEffects(p *multishard.Participant, committed func(multishard.Vote) bool, state *shardState) map[string][]byte {
	pairs, stamp := map[string][]byte{}, state.version+1
	for effect := range p.Effects(committed) {
		for d := newDecoder(effect[1:]); d.More(); {
			c := d.change()
			slot := ops.Slot(c.key)
			key := string(appendDataKey(nil, slot, c.key))
			if pairs[key] = nil; c.version != 0 {
				pairs[key] = append(appendNumbers(nil, c.version, uint64(c.expires)), c.value...)
			}
			if c.version == 0 || c.expires != 0 {
				pairs[string(appendStampKey(nil, slot, c.key))], state.version = appendNumbers(nil, stamp), stamp
			}
		}
	}
	return pairs
}

// ReadDumpEntries passes use the keys of a dump, in the order of their slots, and checks it as
// [ReadDump] does. An entry's bytes are valid during the call.
func ReadDumpEntries(r io.Reader, use func(ops.Entry) error) error {
	d, err := openDump(r)
	for err == nil {
		if err = d.next(); err != nil {
			return fmt.Errorf("reading a dump: %w", err)
		} else if len(d.Key) == 0 {
			break
		}
		if stored, _ := decodeRecord(d.Value); d.Key[0] == prefixData { // next has checked it
			err = use(ops.Entry{Key: d.Key[slotKeyBytes:], Value: stored.value, Version: stored.version, Expires: stored.expires})
		}
	}
	return err
}
