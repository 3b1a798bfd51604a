package mesh

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// A reach is what dialling has shown of a peer since it last started. Each host sends
// only on connections that it dialled, so hearing a peer does not show that it can be told
// anything: it may advertise a wrong address, or be behind a firewall.
type reach struct {
	mu sync.Mutex
	// answered and refused are the outcome of the latest dial of the control lane.
	answered, refused bool
	// oneWaySince is since when the peer has answered without dialling this host, or zero.
	oneWaySince time.Time
}

func (r *reach) set(answered, refused, oneWay bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.answered, r.refused = answered, refused
	if !oneWay {
		r.oneWaySince = time.Time{}
	} else if r.oneWaySince.IsZero() {
		r.oneWaySince = time.Now()
	}
}

func (r *reach) dialledIn() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.oneWaySince = time.Time{}
}

func (r *reach) wasAnswered() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.answered
}

func (r *reach) wasRefused() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.refused
}

func (r *reach) oneWayFor() time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.oneWaySince.IsZero() {
		return 0
	}
	return time.Since(r.oneWaySince)
}

// noteDial takes the outcome of a dial of the control lane.
func (p *peer) noteDial(err error) {
	p.mu.Lock()
	p.reach.set(err == nil, errors.Is(err, ErrRefused), err == nil && !p.hasDialledIn())
	p.mu.Unlock()
	if err != nil {
		p.m.missing.Notify()
	} else if p.cannotDialUs() {
		p.m.log.warn(p.name, "a peer answers, but does not reach this host: check the advertised address and the firewall",
			"peer", p.name, "advertised", p.m.current().self().addr)
	}
}

// hasDialledIn needs p.mu.
func (p *peer) hasDialledIn() bool {
	l := p.inbound[transport.Control]
	return l != nil && l.ctx.Err() == nil
}

// cannotDialUs leaves the peer the time to end one dial and to make another.
func (p *peer) cannotDialUs() bool { return p.reach.oneWayFor() > 2*p.m.cfg.handshakeTimeout() }

// Reachable reports whether a peer answered the latest dial of its address. This host
// itself is reachable unless a peer that it reaches cannot dial it, and none has.
func (m *Mesh) Reachable(id shard.HostID) bool {
	if id != m.id {
		p := m.peer(id)
		return p != nil && p.reach.wasAnswered()
	}
	peers := m.allPeers()
	return !slices.ContainsFunc(peers, (*peer).cannotDialUs) || slices.ContainsFunc(peers, func(p *peer) bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.hasDialledIn()
	})
}
