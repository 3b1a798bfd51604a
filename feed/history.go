package feed

import (
	"bytes"
	"encoding/binary"
	"errors"

	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A History is the events of a state machine in memory. Make it a field of the state, so that
// it is in every snapshot, and return it from a method, as a [shard.Emitter] does:
//
//	func (s *state) Feed() shard.Feed { return &s.Events }
//
// The zero value is ready to use, and takes no memory until the shard is watched.
type History struct {
	log        Log
	generation uint64
	// data is the bytes within the log's bounds.
	data []byte
}

var _ shard.Feed = (*History)(nil)

// Emit records an event about a key, and copies the value. Call it from Apply, once the command
// can no longer be refused. The key and the value together must be under [shard.MaxCommandBytes].
func (h *History) Emit(at shard.Stamp, key string, value []byte) {
	if h.log.Recording() {
		h.log.Emit(at, []byte(key), value, nil)
		h.save()
	}
}

// Split returns the history of a child, which takes the given keys. Call it when the state
// machine gives them up, with the range that cluster.RangeOf finds in the child's Info.
func (h *History) Split(child router.Range) History {
	part := History{log: h.log.Split(child), generation: child.Generation}
	h.generation = child.Generation
	h.save()
	part.save()
	return part
}

func (h *History) save() {
	oldest, head := h.log.Bounds()
	h.data = append(h.data, h.log.Unsaved()...)
	if h.data = h.data[uint64(len(h.data))-(head-oldest):]; len(h.data) == 0 {
		h.data = nil
	}
}

// ApplyFeed implements [shard.Feed].
func (h *History) ApplyFeed(command []byte, at shard.Stamp) (ok bool, err error) {
	defer h.save()
	return h.log.Apply(command, at), nil
}

// QueryFeed implements [shard.Feed].
func (h *History) QueryFeed(query []byte) ([]byte, error) {
	oldest, _ := h.log.Bounds()
	return h.log.Query(query, State{Generation: h.generation}, func(b []byte, from, to uint64) ([]byte, error) {
		return append(b, h.data[from-oldest:to-oldest]...), nil
	})
}

// TakeFeed implements [shard.Feed].
func (h *History) TakeFeed(wanted bool) []byte {
	return h.log.Take(wanted, State{Generation: h.generation})
}

// MarshalBinary encodes the history for a snapshot.
func (h *History) MarshalBinary() ([]byte, error) {
	return append(h.log.Append(binary.AppendUvarint(nil, h.generation)), h.data...), nil
}

// UnmarshalBinary is the reverse of MarshalBinary.
func (h *History) UnmarshalBinary(data []byte) error {
	generation, n := binary.Uvarint(data)
	var log Log
	rest, err := log.Decode(data[max(n, 0):])
	if err != nil {
		return err
	} else if oldest, head := log.Bounds(); n <= 0 || head-oldest != uint64(len(rest)) {
		return errors.New("not an encoded feed.History")
	}
	*h = History{log: log, generation: generation}
	if len(rest) > 0 {
		h.data = bytes.Clone(rest)
	}
	return nil
}
