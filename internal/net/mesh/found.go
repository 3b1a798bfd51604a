package mesh

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// A foundingView is what a host with no cluster has heard.
type foundingView struct {
	// lastFailure is why the last attempt to found or join failed.
	lastFailure atomic.Pointer[string]
	changed     runq.Signal
	// tooLate is set once the host has heard that the cluster was founded without its
	// directory, and it has addresses to join instead.
	tooLate atomic.Bool

	mu     sync.Mutex
	hellos map[string]*meshpb.Hello // the latest of each name
}

func (v *foundingView) hear(h *meshpb.Hello) {
	v.mu.Lock()
	defer v.mu.Unlock()
	name := h.GetFrom().GetName()
	if _, known := v.hellos[name]; known || len(v.hellos) < maxMembers {
		v.hellos[name] = h
		v.changed.Notify()
	}
}

// forget drops a founder that went away with nothing stored: it may come back
// with another directory.
func (v *foundingView) forget(name string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.hellos[name].GetCluster() == 0 {
		delete(v.hellos, name)
	}
}

func (v *foundingView) heard() map[string]*meshpb.Hello {
	v.mu.Lock()
	defer v.mu.Unlock()
	return maps.Clone(v.hellos)
}

func (v *foundingView) blocked(format string, args ...any) {
	lastFailure := fmt.Sprintf(format, args...)
	v.lastFailure.Store(&lastFailure)
}

func (m *Mesh) founderNames(st *state) []string {
	if st.cluster == 0 {
		return m.cfg.founderNames()
	}
	names := make([]string, len(st.founders))
	for i, f := range st.founders {
		names[i] = f.GetName()
	}
	return names
}

// found takes the two steps of founding. Each ends in one atomic write, and a
// host that crashes resumes from the last.
//
// A founder stores one set of identities, once. So when all have stored the
// same set, an emptied founder cannot found again: it needs every other
// founder's consent, and each of them knows it by another identity.
func (m *Mesh) found() {
	if m.current().cluster == 0 {
		m.foundingStep(m.learnFounders)
	}
	if m.current().cluster == 0 && m.founding.tooLate.Load() {
		m.join()
		return
	}
	m.foundingStep(confirmFounders)
}

// foundingStep polls the other founders until step reports that it is done.
func (m *Mesh) foundingStep(step func(*state, map[string]*meshpb.Hello) (done bool, err error)) {
	ctx, cancel := context.WithCancel(m.active)
	defer cancel()
	st := m.current()
	addrs := map[string]string{}
	for _, r := range st.members {
		addrs[r.name] = r.addr
	}
	maps.Copy(addrs, m.cfg.Founders)
	for _, name := range m.founderNames(st) {
		if name != m.cfg.Name {
			m.running.Go(func() { m.pollFounder(ctx, target{addr: addrs[name], name: name}) })
		}
	}
	for {
		var done bool
		err := m.update(func(st *state) (err error) {
			done, err = step(st, m.founding.heard())
			return err
		})
		if err != nil {
			m.fail(err)
		}
		if done || !m.founding.changed.Wait(ctx) {
			return
		}
	}
}

func (m *Mesh) pollFounder(ctx context.Context, to target) {
	for pause := (retryDelay{}); ; {
		conn, theirs, err := m.dial(ctx, to, transport.Bulk, meshpb.Purpose_PURPOSE_FOUND)
		switch {
		case err == nil:
			_ = conn.Close()
			m.founding.hear(theirs)
		case ctx.Err() != nil:
		case refusedFor(err, meshpb.Reason_REASON_ALREADY_FOUNDED) && len(m.cfg.Join) > 0 && m.current().cluster == 0:
			m.founding.tooLate.Store(true)
			m.founding.changed.Notify()
			return
		case refusedFor(err, meshpb.Reason_REASON_ALREADY_FOUNDED, meshpb.Reason_REASON_FOUNDERS_DIFFER, meshpb.Reason_REASON_VERSION):
			m.fail(fmt.Errorf("founding: %w", err))
		default:
			m.founding.forget(to.name)
			m.founding.blocked("waiting for founder %q at %s: %v", to.name, to.addr, err)
		}
		if !pause.wait(ctx, nil) {
			return
		}
	}
}

// learnFounders fixes the founders' identities once all are known, and promises
// what they all support.
func (m *Mesh) learnFounders(st *state, heard map[string]*meshpb.Hello) (bool, error) {
	if m.founding.tooLate.Load() {
		return true, nil
	}
	heard[m.cfg.Name] = &meshpb.Hello{From: st.self().encode()}
	var founders []*meshpb.Founder
	var records []record
	common := m.cfg.Supports
	for _, name := range m.cfg.founderNames() {
		if heard[name] == nil {
			return false, nil
		}
		r := recordOf(heard[name].GetFrom())
		founders = append(founders, &meshpb.Founder{Name: name, Id: uint64(r.id)})
		records = append(records, r)
		common = common.Min(r.supports)
	}
	st.founders, st.cluster = founders, clusterOf(founders)
	return true, cmp.Or(st.merge(records...), st.promise(common))
}

// confirmFounders ends founding once every founder has stored the identities.
// Any established member of the cluster is proof of that. The cluster starts with
// what they all promised in that same write.
func confirmFounders(st *state, heard map[string]*meshpb.Hello) (bool, error) {
	for _, h := range heard {
		if h.GetEstablished() && h.GetCluster() == st.cluster {
			st.established = true
			return true, st.agree(versionsOf(h.GetAgreed()))
		}
	}
	common := st.self().promised
	for _, f := range st.founders {
		if shard.HostID(f.GetId()) == st.id {
			continue
		}
		h := heard[f.GetName()]
		if h.GetCluster() != st.cluster {
			return false, nil
		}
		common = common.Min(versionsOf(h.GetFrom().GetPromised()))
	}
	st.established = true
	return true, st.agree(common)
}
