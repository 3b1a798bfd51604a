package kv

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// A machine is one replica of one shard. An idle one holds nothing but these
// fields.
type machine struct {
	db *DB
	id shard.ID
	shardState
	staged
	sweep    sweepState
	keyIndex keyIndex
	history  *history
	// participant is nil until the shard has had a transaction across slots. A readView has frozenLocks in its place.
	participant *multishard.Participant
	frozenLocks *multishard.Frozen
	// childSlots is set from a split until its commit.
	childSlots *childSlots
	// holding is set once the replica is known to hold its slots.
	holding bool
}

var _ shard.Durable = (*machine)(nil)

func (db *DB) openMachine(info shard.Info) (shard.StateMachine, error) {
	r, err := cluster.RangeOf(info)
	if err != nil {
		return nil, err
	}
	first, last := ops.SlotSpan(r.Start, r.End)
	return db.open(info.ID, span{first, last, r.Generation})
}

// open uses the span only if the shard has no stored state.
func (db *DB) open(id shard.ID, initial span) (*machine, error) {
	m := &machine{db: db, id: id, shardState: shardState{span: initial}, staged: staged{pebble: db.pebble, disk: db.disk}}
	c, err := readCommit(db.pebble, id)
	if err != nil {
		return nil, err
	}
	if c.found {
		m.shardState, m.sweep.due, m.history = c.shardState, c.due, c.history
		if err := m.loadParticipant(); err != nil {
			return nil, err
		}
	}
	if m.sweep.due != 0 {
		m.scheduleSweep()
	}
	if err := m.keyIndex.open(&db.indexing, &m.staged, id); err != nil {
		return nil, err
	}
	m.keyIndex.schedule(&m.shardState)
	return m, nil
}

// A commit is a shard's stored state. Its index is zero from a split, or from the
// start of a restore, until the replica commits.
type commit struct {
	shardState
	index   uint64
	due     int64
	history *history
	found   bool
}

func readCommit(r pebble.Reader, id shard.ID) (c commit, err error) {
	_, err = lookUp(r, appendShardKey(nil, id, partState), func(value []byte) (err error) {
		c, err = decodeCommit(value)
		return err
	})
	if err != nil {
		return c, fmt.Errorf("reading the state of shard %d: %w", id, err)
	}
	return c, nil
}

func (m *machine) stageState(id shard.ID, s *shardState, h *history, index uint64) error {
	if err := m.stageHistory(id, h); err != nil {
		return err
	}
	var key [16]byte
	var value [160]byte
	return m.set(appendShardKey(key[:0], id, partState), h.appendTo(appendNumbers(s.appendTo(value[:0]), index, uint64(m.sweep.due))), nil)
}

func decodeCommit(value []byte) (commit, error) {
	d := newDecoder(value)
	c := commit{shardState: d.shardState(), index: d.Uint(), due: d.time(), history: d.history(), found: true}
	return c, d.finish()
}

// smallReplyBytes is room for the reply to one put.
const smallReplyBytes = 24

func (m *machine) Apply(commands []shard.Command) error {
	x := newExecution(m)
	defer x.release()
	var replies []byte
	for i := range commands {
		c := &commands[i]
		if c.Index != x.entry.index {
			x.entry = entryLoad{index: c.Index}
		}
		m.clock = max(m.clock, c.Time.UnixMilli())
		if m.history != nil {
			m.history.at = stampOf(c)
		}
		reply, err := m.apply(x, c)
		if err != nil {
			return fmt.Errorf("applying entry %d: %w", c.Index, err)
		}
		if len(reply) > smallReplyBytes {
			c.Result = bytes.Clone(reply)
			continue
		}
		if replies == nil {
			replies = make([]byte, 0, (len(commands)-i)*smallReplyBytes)
		}
		replies = append(replies, reply...)
		c.Result = replies[len(replies)-len(reply) : len(replies) : len(replies)]
	}
	return nil
}

func stampOf(c *shard.Command) shard.Stamp {
	return shard.Stamp{Index: c.Index, Number: c.Number, Time: c.Time}
}

// apply returns a reply that is valid until x is next used.
func (m *machine) apply(x *execution, c *shard.Command) ([]byte, error) {
	d := newDecoder(c.Data)
	switch d.byte() {
	case typeTxn:
		return x.run(&d, view{sequence: d.view().sequence}, true)
	case typeTick:
		return []byte{statusOK}, d.finish()
	case typeSweep:
		m.keyIndex.stepDue = true
		return []byte{statusOK}, errors.Join(d.finish(), m.reclaim(x))
	case typeLoad:
		return m.load(&d)
	case typeFlush:
		part := d.span()
		if err := d.finish(); err != nil || !m.covers(part) {
			return []byte{statusWrongRange}, err
		}
		if m.participant.Blocks(allKeys) {
			return m.lockedWrite(0), nil
		}
		return []byte{statusOK}, m.flush(part)
	}
	if multishard.IsRequest(c.Data) {
		return m.ensureParticipant().Apply(partMachine{x}, c.Data, stampOf(c))
	}
	if ok, err := m.ApplyFeed(c.Data, stampOf(c)); ok {
		return nil, err
	}
	return nil, errMalformed
}

func (m *machine) flush(part span) error {
	m.version++
	m.flushed = m.version
	m.emitFlush(part)
	return errors.Join(m.clear(part), m.keyIndex.drop())
}

func (m *machine) Query(query []byte) ([]byte, error) {
	if err := m.db.Err(); err != nil {
		return nil, err
	}
	if multishard.IsRequest(query) {
		return m.participant.Query(partMachine{&execution{m: m}}, query), nil
	}
	d := newDecoder(query)
	switch kind, v := d.byte(), d.view(); kind {
	case typeTxn:
		x := newExecution(m)
		defer x.release()
		reply, err := x.run(&d, v, false)
		if v.room != 0 && len(reply)>>v.room != 0 {
			return []byte{statusNoRoom}, err
		}
		return bytes.Clone(reply), err
	case typeScan, typeScanRange:
		return m.scan(&d, kind, v)
	case typeCount, typeCountRange:
		return m.count(&d, kind, v)
	case typeProgress:
		return m.progress(&d, v)
	}
	return nil, errMalformed
}

func (m *machine) Commit(mark shard.Mark) error {
	if err := m.db.Err(); err != nil {
		return err
	}
	if m.holding = m.holding || m.db.slotOwners.reserve(m.id, m.span); !m.holding {
		return errHeld
	}
	var key [16]byte
	err := errors.Join(
		m.stageParticipant(m.id, m.participant),
		m.stageState(m.id, &m.shardState, m.history, mark.Index),
		m.set(binary.BigEndian.AppendUint32(appendShardKey(key[:0], m.id, partMarks), mark.Slot), mark.Data, nil))
	if err != nil {
		return err
	}
	if err := m.write(); err != nil {
		return err
	}
	if err := m.keyIndex.advance(&m.shardState); err != nil {
		return err
	}
	if m.sweep.changed {
		m.scheduleSweep()
	}
	if m.childSlots != nil {
		return m.commitSplit()
	}
	return m.db.Err()
}

// Staged counts the events too, which join the batch only at Commit.
func (m *machine) Staged() int {
	if m.history == nil {
		return m.staged.Staged()
	}
	return m.staged.Staged() + m.history.UnsavedBytes()
}

func (m *machine) Marks() (marks [][]byte, err error) {
	err = iterate(m.pebble, m.ownKeys(partMarks, partEnd), func(it *pebble.Iterator) error {
		for ok := it.First(); ok; ok = it.Next() {
			marks = append(marks, bytes.Clone(it.Value()))
		}
		return nil
	})
	return marks, err
}

func (m *machine) ownKeys(from, to byte) *pebble.IterOptions {
	return &pebble.IterOptions{LowerBound: appendShardKey(nil, m.id, from), UpperBound: appendShardKey(nil, m.id, to)}
}

// Sync runs beside the other methods, so it uses only fields that never change.
func (m *machine) Sync(index uint64) error {
	return m.db.disk.Sync(index, m.ownKeys(partState, partMarks), func(value []byte) (durable uint64, err error) {
		c, err := decodeCommit(value)
		return c.index, err
	})
}

func (m *machine) Destroy() error {
	m.discard()
	m.cancelSweeps()
	m.dropParticipant()
	// A parent may be handing over slots right now. Its host then destroys them anew.
	held, ok := m.db.slotOwners.of(m.id)
	err := errors.Join(m.deleteRange(m.ownKeys(partState, partEnd)), m.deleteRange(historyBounds(m.id)), m.deleteRange(participantBounds(m.id)), m.keyIndex.drop())
	if ok {
		err = errors.Join(err, m.clear(held))
	}
	if err != nil {
		return err
	}
	if err := errors.Join(m.write(), m.db.disk.Flush()); err != nil {
		return err
	}
	if ok {
		m.db.slotOwners.release(m.id)
	}
	m.holding = false
	return nil
}

// Close leaves the shard's sweeps scheduled, so that its keys expire on time if it is only unloaded.
func (m *machine) Close() error {
	m.discard()
	return nil
}

func (m *machine) cancelSweeps() {
	m.db.sweeps.cancel(m.id)
	m.db.indexing.builds.cancel(m.id)
}
