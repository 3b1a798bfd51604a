package mesh

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/transport"
)

// search looks for peers that have moved, whenever one cannot be reached. A host that
// moves alone tells its peers by dialling them, but two that both moved would dial each
// other's old addresses for ever.
//
// An address is only a place to ask. The handshake says who answers there, and gives
// each side the other's record, so a wrong or stale address does no harm.
func (m *Mesh) search() {
	for m.missing.Wait(m.active) {
		var probes sync.WaitGroup
		for _, addr := range m.searchAddresses() {
			probes.Go(func() { m.probe(addr) })
		}
		probes.Wait()
		select {
		case <-time.After(m.cfg.Timeout):
		case <-m.active.Done():
		}
	}
}

// searchAddresses returns where a member may be, and is not being dialled anyway: the
// addresses of the configuration, the one that this host left, and those of peers at
// which some other host answers.
func (m *Mesh) searchAddresses() []string {
	peers, st := m.allPeers(), m.current()
	if len(peers) == 0 {
		return nil
	}
	addrs := map[string]bool{m.formerAddr: true}
	for _, addr := range slices.AppendSeq(slices.Clone(m.cfg.Join), maps.Values(m.cfg.Founders)) {
		addrs[addr] = true
	}
	for _, p := range peers {
		delete(addrs, st.members[p.id].addr)
	}
	for _, p := range peers {
		if p.reach.wasRefused() {
			addrs[st.members[p.id].addr] = true
		}
	}
	delete(addrs, st.self().addr)
	delete(addrs, "")
	return slices.Collect(maps.Keys(addrs))
}

// probe trades records with whichever member answers at an address.
func (m *Mesh) probe(addr string) {
	conn, theirs, err := m.dial(m.active, target{addr: addr}, transport.Bulk, meshpb.Purpose_PURPOSE_PROBE)
	if err == nil {
		_ = m.meet(theirs) // a failure to store it stops the host
		_ = conn.Close()
	} else if refused, ok := errors.AsType[*refusedError](err); ok {
		if p := m.peer(refused.by.id); p != nil && p.name == refused.by.name {
			_ = p.heed(err) // it has been logged
		}
	}
}
