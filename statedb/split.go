package statedb

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

const (
	errSplitPoint = shard.Rejection("a shard can give up only its last keys, and not all of them")
	errSplitZero  = shard.Rejection("a shard cannot start at a key that has a zero byte")
)

// extentOf returns the keys that a shard of a key space was created with.
func extentOf(info shard.Info) (extent, error) {
	if len(info.Params) == 0 {
		return extent{generation: 1}, nil
	}
	r, err := cluster.RangeOf(info)
	e := extent{Range{r.Start, r.End}, r.Generation}
	switch {
	case err != nil:
		return e, err
	case hasZero(e.Start):
		return e, fmt.Errorf("%w: %.80q", errSplitZero, e.Start)
	case e.isEmpty():
		return e, fmt.Errorf("shard %d has no keys", info.ID)
	}
	return e, nil
}

// A splitter is a replica of a key space, with the methods of [shard.Splitter] and
// [shard.Reserver].
type splitter struct{ r *replica }

// Split stores the child's record beside the parent's. No value moves.
func (s splitter) Split(child shard.Info) (shard.Snapshot, error) {
	r := s.r
	e, err := extentOf(child)
	if hasZero(e.Start) {
		return nil, errSplitZero
	} else if err != nil || e.Start == "" {
		return nil, errSplitPoint
	}
	stored, found, err := readRecord(r.db.disk.Pebble, child.ID)
	switch {
	case err != nil:
		return nil, err
	case e.generation <= r.generation && stored.phase == phaseInherited:
		return inheritance{stored.extent}, nil
	case e.generation <= r.generation:
		return nil, nil
	case e.Start <= r.Start || e.End != r.End:
		return nil, errSplitPoint
	case found || r.db.owners.of(child.ID) != nil:
		// Other hosts may not have that shard, so this cannot be a rejection.
		return nil, fmt.Errorf("the child's ID %d belongs to another shard on this host", child.ID)
	}
	r.End, r.generation = e.Start, e.generation
	r.stage().child = &holding{id: child.ID, kind: r.info.Kind, extent: e}
	if r.participant != nil {
		if err := stageParticipant(r.staged.batch, child.ID, r.participant.Split(e.Start)); err != nil {
			return nil, err
		}
	}
	return inheritance{e}, errors.Join(r.splitHistory(child.ID, e), r.setRecord(r.staged.batch, child.ID, phaseInherited, 0, e))
}

func (s splitter) Claim() []byte { return s.r.appendTo(nil) }

func (s splitter) Reserve(claim []byte) bool {
	e, err := decodeExtent(claim)
	return err == nil && e.inSpace() && s.r.reserve(e)
}

// sizing is the outcome of the last reading of a whole replica.
type sizing struct {
	mu        sync.Mutex
	diskBytes uint64
	middle    string
}

const (
	// A replica is read again when its size on disk has changed by one part in
	// resizeShare of the limit.
	resizeShare = 8
	// samplesPerLimit is how many keys are sampled from values that fill the limit.
	samplesPerLimit = 64
)

// Oversized is a function for [cluster.Space.Oversized]. It returns a key near the middle
// of a shard whose values take more than [Config.SplitBytes], both on disk and before
// compression. Keys with the same first part, by [Key], are never parted.
func (db *DB) Oversized(ctx context.Context, _ host.Shard, keys router.Range) (string, error) {
	h := db.owners.of(keys.Shard)
	if h == nil {
		return "", nil
	}
	l := location{string(spaceKey(h.kind)), h.extent}
	size, err := db.diskBytes(l)
	if err != nil || size <= db.splitBytes {
		return "", err
	}
	// That size includes deleted data, so only reading the replica tells.
	last := &h.sizing
	last.mu.Lock()
	defer last.mu.Unlock()
	if max(size, last.diskBytes)-min(size, last.diskBytes) > db.splitBytes/resizeShare {
		if last.middle, err = db.middleOf(ctx, l); err != nil {
			return "", err
		}
		last.diskBytes = size
	}
	return last.middle, nil
}

// middleOf returns "" if the values are within the limit, or cannot be divided.
func (db *DB) middleOf(ctx context.Context, l location) (string, error) {
	var size, sampled uint64
	var samples []string
	step := db.splitBytes/samplesPerLimit + 1
	err := l.eachPair(db.disk.Pebble, func(stored, value []byte) error {
		if size += uint64(len(stored) + len(value)); size < sampled+step {
			return nil
		}
		_, key, _ := bytes.Cut(stored, []byte(tableEnd))
		firstPart, _, _ := bytes.Cut(key, []byte{0})
		samples, sampled = append(samples, string(firstPart)), size
		return ctx.Err()
	})
	if err != nil || size <= db.splitBytes {
		return "", err
	}
	slices.Sort(samples)
	for _, key := range samples[len(samples)/2:] {
		if key > samples[0] { // so that the parent keeps something
			return key, nil
		}
	}
	return "", nil
}
