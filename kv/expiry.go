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
	"github.com/rafthost/raft-host/shard"
)

// A key ceases to exist when its shard's clock reaches its expiry. Dropping its
// bytes after that changes nothing that a read or a snapshot shows, so each
// replica does so from its own index. It needs the log only to move the clock.

const (
	// sweepKeys bounds the work of one sweep command.
	sweepKeys = 4096
	// sweepDelay gathers expiries into one sweep. Up to as much again is added at
	// random, so that one replica's sweep usually spares the others theirs.
	sweepDelay = time.Second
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
	s := &m.sweep
	s.changed = true
	if s.due == 0 || s.due > m.clock {
		return nil
	}
	if !s.inPass {
		s.inPass, s.next, s.passDue = true, m.first, 0
	}
	r, err := m.reader()
	if err != nil {
		return err
	}
	return iterate(r, m.bounds(prefixExpiry), func(it *pebble.Iterator) error {
		budget := sweepKeys
		for ok := it.SeekGE(appendSlot(nil, prefixExpiry, s.next)); ok; {
			entry := it.Key()
			s.next = slotOf(entry)
			if expires := int64(binary.BigEndian.Uint64(entry[slotKeyBytes:])); expires > m.clock {
				s.passDue = earliest(s.passDue, expires)
				x.key = appendSlot(x.key[:0], prefixExpiry, s.next+1)
				ok = it.SeekGE(x.key)
				continue
			}
			if budget--; budget < 0 {
				return nil
			}
			x.key = appendDataKey(x.key[:0], s.next, entry[slotKeyBytes+8:])
			if err := errors.Join(m.dropIfExpired(x.key), m.delete(entry, 0)); err != nil {
				return err
			}
			ok = it.Next()
		}
		s.inPass, s.due = false, s.passDue
		return nil
	})
}

func (m *machine) dropIfExpired(key []byte) error {
	expired, size := false, 0
	if err := m.getRecord(key, func(r record) { expired, size = r.expiredBy(m.clock), len(r.value) }); err != nil || !expired {
		return err
	}
	return errors.Join(m.delete(key, size), m.keyIndex.put(key[slotKeyBytes:], record{}))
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
		m.db.sweeps.set(m.id, due+(sweepDelay+rand.N(sweepDelay)).Milliseconds())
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
