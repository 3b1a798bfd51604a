package statedb

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/base/cursor"
	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// ErrOtherKey rejects a command of an atomic write that uses a key with another first part, by
// [Key], than the key that it was given for. A split could part the two.
const ErrOtherKey = shard.Rejection("a command of an atomic write may use only the keys that have its own key's first part")

// Transactions returns what cluster.Space.Transactions needs for a kind that [NewRangeKind] made, so
// that its shards take part in atomic writes. The logic needs no code for that: each request locks
// the first parts, by [Key], of the keys that it uses, in all tables.
func (db *DB) Transactions(kind string) *multishard.Tracker {
	tracker, _ := db.trackers.LoadOrStore(kind, new(multishard.Tracker))
	return tracker.(*multishard.Tracker)
}

// firstPart returns the name of a key's lock. No shard starts within the keys that share one.
func firstPart(key string) string {
	part, _, _ := strings.Cut(key, "\x00")
	return part
}

func lockOfRange(keys Range) multishard.Lock {
	first := firstPart(keys.Start)
	if hasZero(keys.End) && firstPart(keys.End) == first {
		return multishard.Lock{Key: first}
	}
	return multishard.Lock{Key: first, End: keys.End, Range: true}
}

// A guard is shown each lock that a request needs, before the request uses its keys. An error fails the request.
type guard func(multishard.Lock) error

// guardOfPlain is for a request outside any transaction. It is nil while nothing is locked.
func (r *replica) guardOfPlain() guard {
	if r.participant.Idle() {
		return nil
	}
	return func(l multishard.Lock) error {
		if r.participant.Blocks(l) {
			return multishard.ErrLocked
		}
		return nil
	}
}

func guardOfFrozen(locks *multishard.Frozen) guard {
	if locks == nil {
		return nil
	}
	return func(l multishard.Lock) error {
		for range locks.Writers(l) {
			return multishard.ErrLocked
		}
		return nil
	}
}

// loadParticipant leaves it nil in a shard that has never had a transaction.
func (r *replica) loadParticipant() error {
	if r.participant = nil; !r.inSpace() {
		return nil
	}
	prefix := shardKey(prefixParticipant, r.info.ID)
	err := pebbledb.Iterate(r.db.disk.Pebble, under(prefix).Bounds(), func(it *pebble.Iterator) error {
		for ok := it.First(); ok; ok = it.Next() {
			if r.participant == nil {
				r.participant = multishard.NewDurable()
			}
			value, err := it.ValueAndErr()
			if err == nil {
				err = r.participant.Load(it.Key()[len(prefix):], value)
			}
			if err != nil {
				return fmt.Errorf("reading the transactions of shard %d: %w", r.info.ID, err)
			}
		}
		return nil
	})
	if r.participant == nil {
		r.db.Transactions(r.info.Kind).Forget(r.info.ID)
	} else {
		r.participant.Track(r.db.Transactions(r.info.Kind), r.info.ID)
	}
	return err
}

func stageParticipant(b *batch, id shard.ID, p *multishard.Participant) (err error) {
	for name, value := range p.Unsaved() {
		if key := append(shardKey(prefixParticipant, id), name...); len(value) == 0 {
			err = errors.Join(err, b.Delete(key, nil))
		} else {
			err = errors.Join(err, b.Set(key, value, nil))
		}
	}
	return err
}

func (m rangeMachine[C, R, Q, A]) ApplyTransaction(command []byte, at shard.Stamp, run shard.PartRunner[C, R]) ([]byte, error) {
	if err := m.usable(); err != nil {
		return nil, err
	}
	if m.participant == nil {
		m.participant = multishard.NewDurable()
		m.participant.Track(m.db.Transactions(m.info.Kind), m.info.ID)
	}
	return m.participant.Apply(&partMachine[C, R, Q, A]{machine: m.machine, run: run}, command, at)
}

func (m rangeMachine[C, R, Q, A]) QueryTransaction(query []byte) ([]byte, error) {
	if err := m.usable(); err != nil {
		return nil, err
	}
	return m.participant.Query(&partMachine[C, R, Q, A]{machine: m.machine}, query), nil
}

// A partMachine is a replica as its participant sees it. An effect is a list of changes, each a
// table and key, the size of a value that is deleted, and a value or nothing. An event is a change
// to a table with no name.
type partMachine[C, R, Q, A any] struct {
	machine machine[C, R, Q, A]
	run     shard.PartRunner[C, R]
	commits int
}

func (p *partMachine[C, R, Q, A]) Keys() router.Range {
	return router.Range{Start: p.machine.Start, End: p.machine.End}
}

func (*partMachine[C, R, Q, A]) Group(key string) string { return firstPart(key) }

// errUndo takes back the changes of a command that has only been prepared.
var errUndo = errors.New("prepared")

func (p *partMachine[C, R, Q, A]) Prepare(part multishard.Part, alone bool, at shard.Stamp) (done multishard.Prepared, err error) {
	tx, own := p.machine.begin(at), firstPart(part.Key)
	// The map says which of the locks are for writing.
	locks, order := map[multishard.Lock]bool{}, []multishard.Lock(nil)
	tx.written, tx.guard = map[string]change{}, func(l multishard.Lock) error {
		if !alone && (l.Range || l.Key != own) {
			return fmt.Errorf("%w: it is for %.80q, and uses %.80q", ErrOtherKey, part.Key, l.Key)
		}
		write := l.Write
		l.Write = false
		if _, seen := locks[l]; !seen {
			order = append(order, l)
		}
		locks[l] = locks[l] || write
		return nil
	}
	done.Result, done.Refused, err = p.run(part.Command, func(command C) (result R, err error) {
		err = tx.run(func() (err error) {
			result, err = p.machine.logic.Apply(tx, command, at)
			return err
		})
		return result, err
	})
	if undone := tx.finish(errUndo); err != nil {
		return done, err
	} else if !errors.Is(undone, errUndo) {
		return done, undone
	}
	for _, l := range order {
		l.Write = locks[l]
		done.Locks = append(done.Locks, l)
	}
	if !done.Refused {
		tx.staged.entryBytes += tx.bytes
		for _, stored := range slices.Sorted(maps.Keys(tx.written)) {
			c := tx.written[stored]
			done.Effect = appendString(appendCount(appendString(done.Effect, stored[len(tx.prefix):]), c.deletedBytes), string(c.value))
		}
		for _, e := range tx.events {
			done.Effect = appendString(appendCount(appendString(done.Effect, tableEnd+e.key), 0), string(e.value))
		}
	}
	return done, nil
}

func (p *partMachine[C, R, Q, A]) Commit(effects [][]byte, at shard.Stamp) error {
	b, stored, history := p.machine.stage(), []byte(p.machine.prefix), p.machine.history
	// One command can commit several transactions, and their events must not look like one's.
	p.commits++
	at.Time = at.Time.Add(time.Duration(p.commits) * time.Microsecond)
	for _, effect := range effects {
		for in := cursor.New(effect); in.More(); {
			key, deletedBytes, value := in.Bytes(), in.Uint(), in.Bytes()
			err := in.Err()
			switch {
			case err != nil:
			case bytes.HasPrefix(key, []byte(tableEnd)):
				if history != nil {
					history.Emit(at, key[len(tableEnd):], value, nil)
				}
			case len(value) == 0:
				err = b.delete(append(stored, key...), int(deletedBytes))
			default:
				err = b.Set(append(stored, key...), value, nil)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}
