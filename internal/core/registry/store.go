package registry

import (
	"errors"
	"fmt"
	"io/fs"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/wal"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

// A store is the registry's log. It is never collected: an ID takes three records unless
// rivals contend for it, and none once its claim is chosen.
type store struct {
	config Config

	// writing is held during a sync, so that the changes of those who wait share the next.
	// It is no mutex, since waiting for one would stop the clock of testing/synctest.
	writing chan struct{}
	log     *wal.Log // nil until there is something to store
	err     error

	mu      sync.Mutex
	pending *wire.RegistryBatch // nil if there is nothing to sync
	last    record              // that of the last run in pending
}

func openStore(c Config, records *recordTable, a *acceptors) (*store, error) {
	s := &store{config: c, writing: make(chan struct{}, 1)}
	if names, err := c.FS.List(c.Dir); errors.Is(err, fs.ErrNotExist) || err == nil && len(names) == 0 {
		return s, nil
	}
	return s, s.open(func(_ wal.Batch, payload []byte) error {
		var batch wire.RegistryBatch
		// After a recovery the host is in a new cluster, which the old one's agreements do not bind.
		if err := proto.Unmarshal(payload, &batch); err != nil || batch.GetCluster() != c.Cluster() {
			return err
		}
		for _, run := range batch.GetRuns() {
			_, rec := recordFromWire(run.GetRegistration())
			for _, id := range run.GetShards() {
				records.put(shard.ID(id), rec)
			}
		}
		if batch.GetAcceptors() != nil {
			*a = acceptorsFromWire(batch.GetAcceptors())
		}
		return nil
	})
}

func (s *store) open(replay func(wal.Batch, []byte) error) (err error) {
	s.log, err = wal.Open(s.config.FS, s.config.Dir, wal.Options{Identity: uint64(s.config.Self)}, replay)
	return err
}

func (s *store) change(fn func(*wire.RegistryBatch)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pending == nil {
		s.pending = new(wire.RegistryBatch)
	}
	fn(s.pending)
}

func (s *store) put(id shard.ID, rec record) {
	s.change(func(b *wire.RegistryBatch) {
		if len(b.Runs) == 0 || rec != s.last {
			b.Runs, s.last = append(b.Runs, &wire.RegistrationRun{Registration: recordToWire(0, rec)}), rec
		}
		run := b.Runs[len(b.Runs)-1]
		run.Shards = append(run.Shards, uint64(id))
	})
}

func (s *store) putAcceptors(a acceptors) {
	s.change(func(b *wire.RegistryBatch) { b.Acceptors = acceptorsToWire(a) })
}

// sync returns once every change so far is durable.
func (s *store) sync() error {
	s.writing <- struct{}{}
	defer func() { <-s.writing }()
	s.mu.Lock()
	batch := s.pending
	s.pending = nil
	s.mu.Unlock()
	if batch == nil || s.err != nil {
		return s.err
	}
	var err error
	if s.log == nil {
		err = s.open(func(wal.Batch, []byte) error { return nil })
	}
	if batch.Cluster = s.config.Cluster(); err == nil {
		err = s.log.Write(marshal(batch))
	}
	if err != nil {
		s.err = fmt.Errorf("writing the registry of shard IDs: %w", err)
		s.config.Fail(s.err)
	}
	return s.err
}

func (s *store) close() error {
	s.writing <- struct{}{}
	defer func() { <-s.writing }()
	if s.err = shard.ErrClosed; s.log == nil {
		return nil
	}
	return s.log.Close()
}

// marshal cannot fail, since the messages hold no strings.
func marshal(m proto.Message) []byte {
	b, _ := proto.Marshal(m)
	return b
}

func recordToWire(id shard.ID, rec record) *wire.Registration {
	w := &wire.Registration{Shard: uint64(id), Promised: uint64(rec.promised), Accepted: uint64(rec.accepted)}
	if c := rec.claim; c.Origin != 0 {
		w.Claim = &wire.Claim{
			Origin: uint32(c.Origin), Kind: c.Kind, Params: c.Params, Voters: c.Voters, Order: c.Order, Parent: uint64(c.Parent),
			Level: c.Limits.Level, MaxClients: c.Limits.MaxClients, MaxResultBytes: c.Limits.MaxResultBytes, Imported: c.Imported,
		}
	}
	return w
}

func recordFromWire(w *wire.Registration) (shard.ID, record) {
	c := w.GetClaim()
	return shard.ID(w.GetShard()), record{ballot(w.GetPromised()), ballot(w.GetAccepted()), Claim{
		Origin: Origin(c.GetOrigin()), Kind: c.GetKind(), Params: c.GetParams(), Voters: c.GetVoters(), Order: c.GetOrder(), Parent: shard.ID(c.GetParent()),
		Limits: codec.Limits{Level: c.GetLevel(), MaxClients: c.GetMaxClients(), MaxResultBytes: c.GetMaxResultBytes()}, Imported: c.GetImported(),
	}}
}

func acceptorsToWire(a acceptors) *wire.Acceptors {
	return &wire.Acceptors{Ballot: uint64(a.ballot), Sealed: uint64(a.sealed), Hosts: sets.Convert[uint64](a.hosts)}
}

func acceptorsFromWire(w *wire.Acceptors) acceptors {
	return acceptors{ballot(w.GetBallot()), ballot(w.GetSealed()), sets.Convert[shard.HostID](w.GetHosts())}
}
