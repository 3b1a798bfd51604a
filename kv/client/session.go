package client

import (
	"container/list"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/rafthost/raft-host/shard"
)

// indexLife is how long an index is taken to be recent enough for a write.
const indexLife = 30 * time.Second

// A session is the client's identity towards one shard. A shard keeps every
// result from a session's oldest open write on, so with one identity for all
// shards a single stuck write would make them all keep everything.
type session struct {
	id uint64

	mu      sync.Mutex
	lastSeq uint64
	open    list.List // the seq of each write that is still awaited, rising
	at      position
	learned time.Time
}

// A position is a committed index of a shard.
type position struct {
	shard shard.ID
	index uint64
}

// An openWrite is a write whose outcome is still awaited.
type openWrite struct {
	seq   uint64
	place *list.Element
}

func (s *session) begin() openWrite {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastSeq++
	return openWrite{s.lastSeq, s.open.PushBack(s.lastSeq)}
}

func (s *session) end(t openWrite) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.open.Remove(t.place)
}

// floor returns the lowest open seq. The caller has an open write.
func (s *session) floor() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	seq, _ := s.open.Front().Value.(uint64)
	return seq
}

func (s *session) recent() (position, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.at, time.Since(s.learned) < indexLife
}

func (s *session) learn(at position) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if at.index != 0 && (at.shard != s.at.shard || at.index >= s.at.index) {
		s.at, s.learned = at, time.Now()
	}
}

// A sessionKey names the cluster too, since a recovered one has another log.
type sessionKey struct {
	cluster uint64
	shard   shard.ID
}

type sessions struct {
	mu      sync.Mutex
	byShard map[sessionKey]*session
}

func (ss *sessions) of(id sessionKey) *session {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	s := ss.byShard[id]
	if s == nil {
		if ss.byShard == nil {
			ss.byShard = map[sessionKey]*session{}
		}
		s = &session{id: max(rand.Uint64(), 1)}
		ss.byShard[id] = s
	}
	return s
}
