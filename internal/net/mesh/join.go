package mesh

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// join asks each contact in turn until one admits this host or refuses it for
// good. One at a time, so that two clusters never both admit it.
func (m *Mesh) join() {
	for pause := (retryDelay{}); ; {
		for _, addr := range m.cfg.Join {
			err := m.joinThrough(addr)
			if err == nil || m.active.Err() != nil {
				return
			}
			if refusedFor(err, meshpb.Reason_REASON_NAME_TAKEN, meshpb.Reason_REASON_REMOVED, meshpb.Reason_REASON_OLD_COPY,
				meshpb.Reason_REASON_FULL, meshpb.Reason_REASON_VERSION) {
				m.fail(fmt.Errorf("joining: %w", err))
				return
			}
			m.founding.blocked("joining through %s: %v", addr, err)
		}
		if !pause.wait(m.active, nil) {
			return
		}
	}
}

// admissionTimeout covers the contact's inquiry, its write, and a long list.
func (c Config) admissionTimeout() time.Duration { return 5 * c.handshakeTimeout() }

func (m *Mesh) joinThrough(addr string) error {
	conn, contact, err := m.dial(m.active, target{addr: addr}, transport.Bulk, meshpb.Purpose_PURPOSE_JOIN)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	ctx, cancel := context.WithTimeout(m.active, m.cfg.admissionTimeout())
	defer cancel()
	var admission meshpb.Admission
	if err := guard(ctx, conn, func() error { return readMessage(conn, &admission, maxAdmissionBytes) }); err != nil {
		return err
	}
	if admission.GetRefusal() != nil {
		return m.refusedBy(conn, contact, admission.GetRefusal(), true)
	}
	records, err := decodeRecords(admission.GetMembers())
	if err != nil {
		return err
	}
	if clusterOf(admission.GetFounders()) != contact.GetCluster() {
		return fmt.Errorf("%w: the founders are not those of cluster %016x", errMalformed, contact.GetCluster())
	}
	return m.update(func(st *state) error {
		st.cluster, st.founders, st.established = contact.GetCluster(), admission.GetFounders(), true
		// If the contact has promised more than this host supports, it did so after
		// admitting it, and this host holds that upgrade back.
		promised := versionsOf(admission.GetPromised()).Min(m.cfg.Supports)
		return cmp.Or(st.merge(records...), st.promise(promised), st.agree(versionsOf(admission.GetAgreed())))
	})
}

func (m *Mesh) serveJoin(conn transport.Conn, theirs *meshpb.Hello) {
	ctx, cancel := context.WithTimeout(m.active, m.cfg.admissionTimeout())
	defer cancel()
	admission := &meshpb.Admission{Refusal: m.admit(ctx, recordOf(theirs.GetFrom()))}
	if admission.GetRefusal() == nil {
		st := m.current()
		admission.Founders, admission.Members = st.founders, st.since(0)
		admission.Agreed, admission.Promised = encodeVersions(st.agreed), encodeVersions(st.self().promised)
	} else {
		m.logRefusal("refused a peer", conn, theirs, admission.GetRefusal())
	}
	_ = guard(ctx, conn, func() error { return writeMessage(conn, admission) }) // the joiner asks again
}

// admit stores a joiner as a member. Asking twice does no harm.
func (m *Mesh) admit(ctx context.Context, joiner record) *meshpb.Refusal {
	holder, _ := m.current().holderOf(joiner.name)
	if holder != 0 && holder != joiner.id {
		if objection := m.checkGone(ctx, holder, joiner.name); objection != nil {
			return objection
		}
	}
	errFull := fmt.Errorf("the cluster has had %d hosts, which is the limit", maxMembers)
	var tooOld *meshpb.Refusal
	err := m.update(func(st *state) error {
		// An upgrade knows only of the hosts that this one admitted before its promise.
		if tooOld = checkSupport(joiner, st.self().promised); tooOld != nil {
			return nil
		}
		now, generation := st.holderOf(joiner.name)
		if _, known := st.members[joiner.id]; known {
			return st.merge(joiner)
		}
		if now != holder {
			return errors.New("the name has just changed hands")
		}
		if len(st.members) >= maxMembers {
			return errFull
		}
		joiner.generation, joiner.joined = generation, time.Now().UnixNano()
		return st.merge(joiner)
	})
	switch {
	case tooOld != nil:
		return tooOld
	case errors.Is(err, errFull):
		return refuse(meshpb.Reason_REASON_FULL, "%v", err)
	case err != nil:
		return refuse(meshpb.Reason_REASON_NOT_YET, "host %q cannot admit host %q now: %v", m.cfg.Name, joiner.name, err)
	}
	m.cfg.Logger.Info("admitted a host", "peer", joiner.name, "id", joiner.id, "addr", joiner.addr)
	return nil
}

// holderOf returns who has a name now, if anyone, and the generation of its next holder.
func (s *state) holderOf(name string) (holder shard.HostID, nextGeneration uint64) {
	for _, r := range s.members {
		if r.name == name {
			nextGeneration = max(nextGeneration, r.generation+1)
			if !r.removed {
				holder = r.id
			}
		}
	}
	return holder, nextGeneration
}

// checkGone refuses unless the holder of a name is gone.
//
// Only an answer from the holder refuses for good. That it was heard lately
// just delays the joiner, which may be the same machine with a new disk,
// started faster than its silence is noticed.
func (m *Mesh) checkGone(ctx context.Context, holder shard.HostID, name string) *meshpb.Refusal {
	taken := refuse(meshpb.Reason_REASON_NAME_TAKEN, "the name %q is held by a live host (%v): choose another name, or stop that host first", name, holder)
	if holder == m.id {
		return taken
	}
	p := m.peer(holder)
	if p == nil {
		return nil
	}
	var heard atomic.Bool
	var inquiries sync.WaitGroup
	ctx, cancel := context.WithTimeout(ctx, m.cfg.handshakeTimeout())
	defer inquiries.Wait()
	defer cancel()
	for _, witness := range m.allPeers() {
		if witness != p && witness.live() {
			inquiries.Go(func() {
				reply, err := witness.call(ctx, witness.ownCalls, routeHears, binary.BigEndian.AppendUint64(nil, uint64(holder)))
				if err == nil && len(reply) > 0 {
					heard.Store(true)
				}
			})
		}
	}
	if l, err := p.connect(ctx, transport.Bulk, meshpb.Purpose_PURPOSE_PROBE); err == nil {
		l.end()
		return taken
	}
	inquiries.Wait()
	// A host that has just started has heard from nobody, and that proves nothing.
	if heard.Load() || p.live() || time.Since(p.knownSince) < m.cfg.handshakeTimeout() {
		return refuse(meshpb.Reason_REASON_NOT_YET, "the name %q is held by a host (%v) that may still be live: waiting for it to fall silent", name, holder)
	}
	return nil
}

// serveHears answers with one byte if this host hears the host in question.
func (m *Mesh) serveHears(_ context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	if len(request) != 8 {
		return nil, errMalformed
	}
	if p := m.peer(shard.HostID(binary.BigEndian.Uint64(request))); p != nil && p.live() {
		return []byte{1}, nil
	}
	return nil, nil
}
