package kv

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// A key ceases to exist when its shard's clock reaches its expiry. Dropping its
// bytes after that changes nothing that a read or a snapshot shows, so each
// replica does so from its own index. It needs the log only to move the clock.
//
// While a shard records events, an expiry is one, and all replicas must emit the same.
// A sweep then counts only the keys that owe an event, which all replicas have, and
// goes on from a slot that they agree on.

const (
	// sweepKeys bounds the work of one sweep command.
	sweepKeys = 4096
	// sweepDelay gathers expiries into one sweep. Up to as much again is added at
	// random, so that one replica's sweep usually spares the others theirs.
	sweepDelay = time.Second
	// watchedSweepDelay takes its place while watchers wait for expiries.
	watchedSweepDelay = 50 * time.Millisecond
	// sweepRetry is the wait after a sweep that this replica has not applied.
	sweepRetry = 10 * time.Second
	// sweepPause is the least time between two rounds of sweeps.
	sweepPause    = 20 * time.Millisecond
	sweepParallel = 32
)

// sweepState is one replica's progress through its index of expiries.
type sweepState struct {
	// due is no later than any expiry in the index, or zero if that is empty.
	due int64
	// A pass takes several sweeps when many keys are due. It has come to the
	// slot next, and left behind no expiry before passDue.
	inPass  bool
	next    int
	passDue int64
	// changed reports that the schedule is out of date.
	changed bool
}

func earliest(a, b int64) int64 {
	if a == 0 || b == 0 {
		return a + b
	}
	return min(a, b)
}

// note takes account of a new entry in the index.
func (s *sweepState) note(expires int64) {
	s.changed = s.changed || s.due == 0 || expires < s.due
	s.due, s.passDue = earliest(s.due, expires), earliest(s.passDue, expires)
}

// reclaim drops some of the keys that have expired.
func (m *machine) reclaim(x *execution) error {
	s, recording := &m.sweep, m.recording()
	s.changed = true
	if s.due == 0 || s.due > m.clock {
		if recording {
			m.history.sweepSlot = 0
		}
		return nil
	}
	switch {
	case !recording && s.inPass:
	case !recording || m.history.sweepSlot == 0:
		s.inPass, s.next, s.passDue = true, m.first, 0
	case !s.inPass || s.next != m.history.sweepSlot:
		// This replica did not see the start of the pass, so it learns nothing from its end.
		s.inPass, s.next, s.passDue = true, m.history.sweepSlot, s.due
	}
	err := m.sweepSlots(x, recording)
	if recording {
		if m.history.sweepSlot = 0; s.inPass {
			m.history.sweepSlot = s.next
		}
	}
	return err
}

func (m *machine) sweepSlots(x *execution, recording bool) error {
	s := &m.sweep
	r, err := m.reader()
	if err != nil {
		return err
	}
	return iterate(r, m.bounds(prefixExpiry), func(it *pebble.Iterator) error {
		budget := sweepKeys
		for ok := it.SeekGE(appendSlot(nil, prefixExpiry, s.next)); ok; {
			entry := it.Key()
			s.next = slotOf(entry)
			expires := int64(binary.BigEndian.Uint64(entry[slotKeyBytes:]))
			if expires > m.clock {
				s.passDue = earliest(s.passDue, expires)
				x.key = appendSlot(x.key[:0], prefixExpiry, s.next+1)
				ok = it.SeekGE(x.key)
				continue
			}
			x.key = appendDataKey(x.key[:0], s.next, entry[slotKeyBytes+8:])
			var stored record
			var size int
			if err := m.getRecord(x.key, func(r record) { stored, size = record{version: r.version, expires: r.expires}, len(r.value) }); err != nil {
				return err
			}
			// An entry that no longer holds leaves its key to the one that does.
			holds := stored.expires == expires
			if holds && m.hasLocks() && m.participant.Blocks(multishard.Lock{Key: string(x.key[slotKeyBytes:])}) {
				// A transaction may yet renew the key, so it is left for a later sweep.
				s.passDue, ok = earliest(s.passDue, expires), it.Next()
				continue
			}
			if !recording || holds && m.owesEvent(stored) {
				if budget--; budget < 0 {
					return nil
				}
			}
			if holds {
				m.emitIfExpired(x.key[slotKeyBytes:], stored)
				if err := errors.Join(m.delete(x.key, size), m.keyIndex.put(x.key[slotKeyBytes:], record{})); err != nil {
					return err
				}
			}
			if err := m.delete(entry, 0); err != nil {
				return err
			}
			ok = it.Next()
		}
		s.inPass, s.due = false, s.passDue
		return nil
	})
}

func (m *machine) scheduleSweep() {
	m.sweep.changed = false
	now := time.Now().UnixMilli()
	switch {
	case m.sweep.due == 0:
		m.db.sweeps.cancel(m.id)
	case m.sweep.inPass:
		m.db.sweeps.set(m.id, now)
	default:
		// A day's cap keeps the sum in range, at the cost of one idle sweep a day.
		due := min(max(m.sweep.due, now), now+(24*time.Hour).Milliseconds())
		delay := sweepDelay
		if m.recording() {
			delay = watchedSweepDelay
		}
		m.db.sweeps.set(m.id, due+(delay+rand.N(delay)).Milliseconds())
	}
}

// A schedule says when each local replica that holds expiries wants a sweep.
// Times are Unix milliseconds, and zero is never.
type schedule struct {
	mu    sync.Mutex
	times map[shard.ID]int64
	// next is when the sweeper will look again, unless woken.
	next int64
	wake runq.Signal
}

func newSchedule() schedule {
	return schedule{times: map[shard.ID]int64{}, wake: runq.NewSignal()}
}

func (s *schedule) set(id shard.ID, at int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.times[id] = at
	if s.next == 0 || at < s.next {
		s.next = at
		s.wake.Notify()
	}
}

func (s *schedule) cancel(id shard.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.times, id)
}

// take returns the shards that are due, and when to look again.
func (s *schedule) take(now int64) (due []shard.ID, next int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, at := range s.times {
		if at <= now {
			due, at = append(due, id), now+sweepRetry.Milliseconds()
			s.times[id] = at
		}
		next = earliest(next, at)
	}
	s.next = next
	return due, next
}

// sweep has no timer while no key has an expiry.
func (s *Store) sweep(ctx context.Context, plan *schedule) {
	for {
		due, next := plan.take(time.Now().UnixMilli())
		round, cancel := context.WithTimeout(ctx, sweepRetry)
		var g errgroup.Group
		g.SetLimit(sweepParallel)
		for _, id := range due {
			g.Go(func() error {
				_, err := s.host.Shard(id).Write(round, []byte{typeSweep})
				return err
			})
		}
		_ = g.Wait() // the schedule already holds each retry
		cancel()

		var timer <-chan time.Time
		if next != 0 {
			timer = time.After(max(time.Until(time.UnixMilli(next)), sweepPause))
		}
		select {
		case <-timer:
		case <-plan.wake:
		case <-ctx.Done():
			return
		}
	}
}
