package hashiraft_test

import (
	"encoding/json"
	"errors"
	"io"
	"maps"
	"sync"

	"github.com/hashicorp/raft"
)

// Store is an FSM as one is written for hashicorp/raft. This file knows nothing of raft-host.
type Store struct {
	mu    sync.Mutex
	items map[string]Item
}

type Item struct {
	Value       string
	ModifyIndex uint64
}

// A Set succeeds if the key was last changed at IfIndex, which is zero for a new key.
type Set struct {
	Key, Value string
	IfIndex    uint64
}

var (
	ErrConflict = errors.New("the key has changed")
	ErrNoKey    = errors.New("no such key")
)

func NewStore() *Store { return &Store{items: map[string]Item{}} }

func (s Set) Encode() []byte {
	data, _ := json.Marshal(s) // strings and numbers always encode
	return data
}

func (s *Store) Apply(log *raft.Log) any {
	var set Set
	if err := json.Unmarshal(log.Data, &set); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.items[set.Key].ModifyIndex != set.IfIndex {
		return ErrConflict
	}
	s.items[set.Key] = Item{set.Value, log.Index}
	return log.Index
}

func (s *Store) Get(key string) (Item, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	item, ok := s.items[key]
	if !ok {
		return item, ErrNoKey
	}
	return item, nil
}

func (s *Store) Snapshot() (raft.FSMSnapshot, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return storeSnapshot(maps.Clone(s.items)), nil
}

func (s *Store) Restore(r io.ReadCloser) error {
	defer r.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.items)
	return json.NewDecoder(r).Decode(&s.items)
}

type storeSnapshot map[string]Item

func (s storeSnapshot) Persist(sink raft.SnapshotSink) error {
	if err := json.NewEncoder(sink).Encode(s); err != nil {
		return errors.Join(err, sink.Cancel())
	}
	return sink.Close()
}

func (storeSnapshot) Release() {}
