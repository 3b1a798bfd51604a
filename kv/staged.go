package kv

import (
	"encoding/binary"
	"errors"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/pebbledb"
)

// largeValueBytes is the size from which only a key's last staged value is
// kept. Otherwise a run of small appends to one large value would stage a copy
// of it for each.
const largeValueBytes = 64 << 10

func (r *record) isLarge(owned bool) bool { return owned && len(r.value) >= largeValueBytes }

// staged is a replica's changes since its last commit.
type staged struct {
	pebble *pebble.DB
	// frozen is what a readView reads in place of the database. It stages nothing.
	frozen *pebble.Snapshot
	// batch has no index until something reads it, which blind puts never do.
	batch *pebble.Batch
	// large overrides the batch. Its keys are stored keys.
	large map[string]record
	// deleted is counted as garbage once it is written.
	deleted pebbledb.Deletions
	disk    *pebbledb.DB
}

// Staged returns how many bytes await Commit, so that the host can commit early
// when small commands have made large changes.
func (s *staged) Staged() (bytes int) {
	if s.batch != nil {
		bytes = s.batch.Len()
	}
	for _, r := range s.large {
		bytes += len(r.value)
	}
	return bytes
}

func (s *staged) writer() *pebble.Batch {
	if s.batch == nil {
		s.batch = s.pebble.NewBatch()
	}
	return s.batch
}

// committed sees what has been written, as of the view if this is one.
func (s *staged) committed() pebble.Reader {
	if s.frozen != nil {
		return s.frozen
	}
	return s.pebble
}

// reader sees the batch over the database, but not the large records.
func (s *staged) reader() (pebble.Reader, error) {
	if s.batch == nil {
		return s.committed(), nil
	}
	if plain := s.batch; !plain.Indexed() {
		s.batch = s.pebble.NewIndexedBatch()
		if err := errors.Join(s.batch.Apply(plain, nil), plain.Close()); err != nil {
			return nil, err
		}
	}
	return s.batch, nil
}

// getRecord passes a stored key's record, if it has one, to use. The value is
// valid during the call.
func (s *staged) getRecord(key []byte, use func(record)) error {
	if r, ok := s.large[string(key)]; ok {
		use(r)
		return nil
	}
	return s.get(key, func(value []byte) error {
		r, err := decodeRecord(value)
		use(r)
		return err
	})
}

func (s *staged) get(key []byte, use func(value []byte) error) error {
	r, err := s.reader()
	if err == nil {
		_, err = lookUp(r, key, use)
	}
	return err
}

// set stages a value that is in two parts.
func (s *staged) set(key, head, tail []byte) error {
	op := s.writer().SetDeferred(len(key), len(head)+len(tail))
	copy(op.Key, key)
	copy(op.Value[copy(op.Value, head):], tail)
	return op.Finish()
}

// putRecord stages a record. It may keep a value that is owned.
func (s *staged) putRecord(key []byte, r record, owned bool) error {
	if r.isLarge(owned) {
		if s.large == nil {
			s.large = map[string]record{}
		}
		s.large[string(key)] = r
		return nil
	}
	if s.large != nil {
		delete(s.large, string(key))
	}
	return s.setRecord(key, r)
}

func (s *staged) setRecord(key []byte, r record) error {
	var head [2 * binary.MaxVarintLen64]byte
	return s.set(key, appendNumbers(head[:0], r.version, uint64(r.expires)), r.value)
}

// delete stages the deletion of a pair.
func (s *staged) delete(key []byte, valueBytes int) error {
	if s.large != nil {
		delete(s.large, string(key))
	}
	return s.disk.Delete(s.writer(), &s.deleted, key, valueBytes)
}

// clear stages the deletion of everything under the slots.
func (s *staged) clear(slots span) error {
	for key := range s.large {
		if slots.holds(slotOf([]byte(key[:slotKeyBytes]))) {
			delete(s.large, key)
		}
	}
	return errors.Join(
		s.deleteRange(slots.bounds(prefixData)), s.deleteRange(slots.bounds(prefixStamp)), s.deleteRange(slots.bounds(prefixExpiry)))
}

// deleteRange leaves an empty range alone: thousands of range tombstones would
// slow every read until the next flush.
func (s *staged) deleteRange(bounds *pebble.IterOptions) error {
	r, err := s.reader()
	if err != nil {
		return err
	}
	return iterate(r, bounds, func(it *pebble.Iterator) error {
		if !it.First() {
			return nil
		}
		return s.disk.DeleteRange(s.writer(), &s.deleted, bounds)
	})
}

// write stores the changes atomically, and does not sync.
func (s *staged) write() error {
	defer s.discard()
	for key, r := range s.large {
		if err := s.setRecord([]byte(key), r); err != nil {
			return err
		}
	}
	return s.disk.Commit(s.writer(), s.deleted)
}

func (s *staged) discard() {
	if s.batch != nil {
		_ = s.batch.Close() // it fails only when closed twice
	}
	s.batch, s.large, s.deleted = nil, nil, pebbledb.Deletions{}
}
