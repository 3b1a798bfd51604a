package lifecycle

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// callMaking asks a host whether its [Maker] is working on a shard.
const callMaking = "cluster.making"

// make takes reserved shards to ready. They are named shards, or all those of one key space.
// It gives up on those that can never get there, and returns nil if others in their place may.
func (m *Manager) make(ctx context.Context, records []*record) error {
	stranded, err := m.attempt(ctx, records, m.Host.Create)
	switch {
	case err == nil:
		return m.directory.Transition(ctx, records, directory.Creating, directory.Ready)
	case ctx.Err() != nil || errors.Is(err, shard.ErrClosed):
		return err
	case errors.Is(err, shard.ErrIDTaken):
		return m.dropTaken(ctx, records)
	case len(stranded) == 0:
		return errors.Join(err, m.abandon(ctx, records))
	case records[0].Name == "":
		return m.abandon(ctx, records)
	}
	return m.abandon(ctx, stranded)
}

func (m *Manager) abandon(ctx context.Context, records []*record) error {
	return m.directory.Transition(ctx, records, directory.Creating, directory.Abandoned)
}

// attempt has the replicas made. It stops if most voters of some shards are down, and
// returns those shards.
func (m *Manager) attempt(ctx context.Context, records []*record, create Maker) (stranded []*record, err error) {
	ctx, cancel := context.WithCancel(ctx)
	var watching sync.WaitGroup
	watching.Go(func() {
		defer cancel()
		for len(stranded) == 0 && peers.Sleep(ctx, m.Host, patienceTicks*m.Tick) {
			live := peers.Live(m.Host)
			stranded = slices.DeleteFunc(slices.Clone(records), func(r *record) bool { return hasMajority(r, live) })
		}
	})
	specs := make([]host.Spec, len(records))
	for i, r := range records {
		specs[i] = specOf(r)
	}
	err = create(ctx, specs...)
	cancel()
	watching.Wait()
	return stranded, err
}

func hasMajority(r *record, live []host.Member) bool {
	side := shard.Side{Voters: len(r.Placement.GetVoters())}
	for _, h := range live {
		if slices.Contains(r.Placement.GetVoters(), uint64(h.ID)) {
			side.Reachable++
		}
	}
	return side.HasMajority()
}

func specOf(r *record) host.Spec {
	s := host.Spec{ID: shard.ID(r.Id), Kind: r.Kind, Voters: directory.HostIDs(r.Placement.GetVoters())}
	if r.Name == "" {
		s.Params = directory.RangeParams(router.Range{Start: string(r.Start), End: string(r.End), Generation: 1})
	} else {
		s.Params, _ = proto.Marshal(&directorypb.Params{Name: r.Name}) // a record's name is valid text
	}
	return s
}

// dropTaken forgets the records whose IDs the application has used for shards of its own,
// which must not be removed.
func (m *Manager) dropTaken(ctx context.Context, records []*record) error {
	var taken, rest []*record
	for _, r := range records {
		if _, err := m.attempt(ctx, []*record{r}, m.Host.Create); errors.Is(err, shard.ErrIDTaken) {
			taken = append(taken, r)
		} else {
			rest = append(rest, r)
		}
	}
	if records[0].Name == "" {
		if err := m.abandon(ctx, rest); err != nil {
			return err
		}
	}
	return m.directory.Transition(ctx, taken, directory.Creating, directory.Forgotten)
}

// makeWith is make for a [Maker], which gets one attempt.
func (m *Manager) makeWith(ctx context.Context, records []*record, maker Maker) error {
	m.setMaking(records, true)
	defer m.setMaking(records, false)
	stranded, err := m.attempt(ctx, records, maker)
	switch {
	case errors.Is(err, shard.ErrIDTaken):
		return errors.Join(err, m.directory.Transition(ctx, records, directory.Creating, directory.Forgotten))
	case err != nil && len(stranded) > 0:
		return errors.Join(fmt.Errorf("%w: most hosts of shard %d went down", shard.ErrNoQuorum, stranded[0].Id), m.abandon(ctx, records))
	case err != nil:
		return errors.Join(err, m.abandon(ctx, records))
	}
	if err := m.directory.Transition(ctx, records, directory.Creating, directory.Ready); err != nil {
		return err
	}
	if err := m.directory.Sync(ctx); err != nil {
		return err
	}
	if i := slices.IndexFunc(records, m.isGivenUp); i >= 0 {
		return fmt.Errorf("shard %d was deleted, or this host was taken for dead, before its data was in place", records[i].Id)
	}
	return nil
}

func (m *Manager) setMaking(records []*record, making bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, r := range records {
		if m.making[r.Id] = true; !making {
			delete(m.making, r.Id)
		}
	}
}

// serveMaking answers with one byte if this host is making the shard.
func (m *Manager) serveMaking(_ context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if id, n := binary.Uvarint(request); n > 0 && m.making[id] {
		return []byte{1}, nil
	}
	return nil, nil
}

// makerHasGone reports whether a shard's only maker is down, or has stopped working on it.
func (m *Manager) makerHasGone(ctx context.Context, r *record) bool {
	ctx, cancel := context.WithTimeout(ctx, peers.CallTimeout)
	defer cancel()
	maker := shard.HostID(r.Maker)
	if reply, err := m.Host.Call(ctx, maker, callMaking, binary.AppendUvarint(nil, r.Id)); err == nil {
		return len(reply) == 0
	}
	return !slices.ContainsFunc(peers.Live(m.Host), func(h host.Member) bool { return h.ID == maker })
}
