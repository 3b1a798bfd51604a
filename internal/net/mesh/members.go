package mesh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
)

// A Member is a host that belongs, or belonged, to the cluster.
type Member struct {
	ID     shard.HostID
	Name   string
	Addr   string
	Labels map[string]string
	// Removed means that the host was expelled, or its name taken over.
	Removed bool
	// Release and Supports are from the host's [Config], as of its latest start.
	Release  string
	Supports level.Versions
	// Promised is the least that the host can start with.
	Promised level.Versions
}

// Members lists every host ever known, this one included, by name.
func (m *Mesh) Members() []Member { return m.current().list() }

// Name returns a host's name, or its ID in hexadecimal if the host is unknown.
func (m *Mesh) Name(id shard.HostID) string {
	if r, known := m.current().members[id]; known {
		return r.name
	}
	return id.String()
}

func (r record) member() Member {
	return Member{
		ID: r.id, Name: r.name, Addr: r.addr, Labels: maps.Clone(r.labels), Removed: r.removed,
		Release: r.release, Supports: r.supports, Promised: r.promised,
	}
}

func (s *state) list() []Member {
	out := make([]Member, 0, len(s.members))
	for _, r := range s.members {
		out = append(out, r.member())
	}
	slices.SortFunc(out, func(a, b Member) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID)) })
	return out
}

// Expel bars a host from the cluster for good. It returns once that is stored
// here, and the other hosts learn it by gossip. A host that expels itself
// needs a peer to store the news, and then fails.
func (m *Mesh) Expel(id shard.HostID) error {
	st := m.current()
	r, known := st.members[id]
	if !known || !st.established {
		return fmt.Errorf("%w: %v", shard.ErrUnknownHost, id)
	}
	r.removed = true
	if id == m.id {
		return m.leave(r)
	}
	return m.learn(r)
}

// leave has a peer store this host's removal. The peer may hang up before it
// answers; then the news comes back as the refusal of the next dial.
func (m *Mesh) leave(tombstone record) error {
	for _, p := range m.allPeers() {
		ctx, cancel := context.WithTimeout(m.active, m.cfg.handshakeTimeout())
		if p.tell(ctx, &meshpb.Gossip{Members: []*meshpb.Member{tombstone.encode()}}) == nil {
			_ = m.learn(tombstone) // a failure stops the host just as well
		}
		<-ctx.Done()
		cancel()
	}
	if m.current().self().removed {
		return nil
	}
	return fmt.Errorf("host %q cannot expel itself with no peer to tell: %w", m.cfg.Name, ErrUnreachable)
}

func errRemoved(cfg Config) error {
	return fmt.Errorf("%w: host %q was expelled from its cluster, or its name was taken over, or it was left behind by a recovery or found to be an old copy; to come back, move %s aside and join from an empty directory",
		ErrRefused, cfg.Name, cfg.Dir)
}

// learn merges records that came from a member.
func (m *Mesh) learn(records ...record) error {
	return m.update(func(st *state) error { return st.merge(records...) })
}

// meet stores what a member's hello says, before anything else is read from it.
func (m *Mesh) meet(h *meshpb.Hello) error {
	return m.update(func(st *state) error {
		return cmp.Or(st.merge(recordOf(h.GetFrom())), st.agree(versionsOf(h.GetAgreed())))
	})
}

// update changes a copy of the state, stores it, and only then acts on it.
func (m *Mesh) update(change func(*state) error) error {
	m.updating.lock()
	defer m.updating.unlock()
	if m.active.Err() != nil {
		return m.stopped()
	}
	old := m.current()
	st := old.clone()
	if err := change(st); err != nil {
		return err
	}
	if st.self().epoch > m.epoch {
		err := fmt.Errorf("%w: %s", ErrRefused, oldCopy(m.cfg.Name, m.epoch, st.self().epoch))
		m.retire(err)
		return err
	}
	if st.revision == old.revision && st.cluster == old.cluster && st.established == old.established {
		return nil
	}
	if err := store(m.cfg, st); err != nil {
		m.fail(err)
		return err
	}
	m.publish(st)
	return nil
}

// retire stops a host that is an old copy, for good: each start raises its epoch,
// so it would soon pass for the real one. The caller holds m.updating.
func (m *Mesh) retire(cause error) {
	if m.active.Err() != nil {
		return
	}
	st := m.current().clone()
	self := st.self()
	self.removed = true
	st.put(self)
	m.fail(errors.Join(cause, store(m.cfg, st)))
}

// publish makes a stored state current, and brings the peers in line with it.
// The caller holds m.updating.
func (m *Mesh) publish(st *state) {
	var added []*peer
	m.mu.Lock()
	raised := st.agreed != m.state.agreed
	m.state = st
	for id, r := range st.members {
		switch p := m.peers[id]; {
		case id == m.id || !st.established:
		case p == nil && !r.removed:
			m.peers[id] = newPeer(m, r)
			added = append(added, m.peers[id])
		case p != nil && r.removed:
			delete(m.peers, id)
			p.remove()
		case p != nil:
			p.observe(r)
			if raised && !r.promised.Covers(st.agreed) {
				// A host that had been expelled may have admitted this one unnoticed.
				// The next handshake refuses it, or has it store the agreement.
				p.redial()
			}
			p.news.Notify()
		}
	}
	m.agreed.Store(&st.agreed)
	m.mu.Unlock()
	if raised {
		m.cfg.Logger.Info("the cluster has agreed on its versions", "cluster_level", st.agreed.Level, "app_version", st.agreed.App)
	}

	if st.self().removed {
		m.fail(errRemoved(m.cfg))
		return
	}
	for _, p := range added {
		m.endpoint.AddPeer(p.id)
		close(p.added)
		m.running.Go(p.run)
	}
	if st.established && !m.isReady() {
		close(m.ready)
	}
}

func (m *Mesh) peer(id shard.HostID) *peer {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.peers[id]
}

func (m *Mesh) allPeers() []*peer {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.peers))
}

// gossip sends the peer each record that it has not acknowledged. The peer
// stores records before it answers, so nothing need be sent twice. While the
// peer is out of reach this waits for the control lane to connect.
func (p *peer) gossip() {
	var acknowledged uint64
	var retry retryDelay
	for p.news.Wait(p.life) {
		for p.connected.Load() {
			st := p.m.current()
			if st.revision == acknowledged {
				break
			}
			if err := p.tell(p.life, st.gossip(acknowledged)); err == nil {
				acknowledged, retry = st.revision, retryDelay{}
			} else if !retry.wait(p.life, p.news) {
				return
			}
		}
	}
}

// gossip returns what changed after a revision.
func (s *state) gossip(revision uint64) *meshpb.Gossip {
	return &meshpb.Gossip{Members: s.since(revision), Agreed: encodeVersions(s.agreed)}
}

func (p *peer) tell(ctx context.Context, gossip *meshpb.Gossip) error {
	request, err := proto.Marshal(gossip)
	if err == nil {
		_, err = p.call(ctx, p.ownCalls, routeGossip, request)
	}
	return err
}

func (s *state) checkNotRemoved(sender shard.HostID) error {
	if s.members[sender].removed {
		return fmt.Errorf("%w: its sender was removed", ErrRefused)
	}
	return nil
}

func (m *Mesh) serveGossip(_ context.Context, from shard.HostID, request []byte) ([]byte, error) {
	var gossip meshpb.Gossip
	var records []record
	err := proto.Unmarshal(request, &gossip)
	if err == nil {
		records, err = decodeRecords(gossip.GetMembers())
	}
	if err == nil {
		err = m.update(func(st *state) error {
			return cmp.Or(st.checkNotRemoved(from), st.merge(records...), st.agree(versionsOf(gossip.GetAgreed())))
		})
	}
	if err != nil && m.active.Err() == nil {
		m.log.warn(from.String(), "ignored a member list", "peer", m.Name(from), "err", err)
	}
	return nil, err
}
