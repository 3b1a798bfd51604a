package quic

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	quicgo "github.com/quic-go/quic-go"

	"github.com/rafthost/raft-host/transport"
)

const (
	// handshakeSilence is when a handshake starts afresh. QUIC doubles its wait
	// between attempts, and would be slow to find a peer that has just come back.
	handshakeSilence = time.Second
	// reuseSilence, plus a few round trips, is how long an old session has to
	// show that it is alive. A wrong verdict costs only a handshake.
	reuseSilence = 250 * time.Millisecond
)

// A route names the session that dials share.
type route struct {
	peer netip.AddrPort
	bulk bool
	// stripe is zero but for the further sessions of the bulk lane.
	stripe int
}

// An attempt is one handshake. Its results are set before done is closed.
type attempt struct {
	done    chan struct{}
	session *session
	err     error
}

// Dial implements [transport.Transport]. It returns only once the peer has
// answered, and gives up after five seconds.
func (t *Transport) Dial(ctx context.Context, addr string, lane transport.Lane) (transport.Conn, error) {
	return t.endpoint.Dial(ctx, addr, lane, func(ctx context.Context) (transport.Conn, error) {
		peers, err := t.resolve(ctx, addr)
		if err != nil {
			return nil, err
		}
		for {
			silent := false
			for _, peer := range peers {
				var c *conn
				if c, err = t.dialRoute(ctx, route{peer: peer, bulk: lane == transport.Bulk}, requestLane(lane)); err == nil {
					if lane == transport.Bulk && c.session.hasStripes() {
						return t.newSplitConn(c, peer), nil
					}
					return c, nil
				}
				if ctx.Err() != nil {
					return nil, err
				}
				if isSilence(err) {
					silent = true
				}
			}
			if !silent {
				return nil, err
			}
		}
	})
}

func isSilence(err error) bool {
	_, idle := errors.AsType[*quicgo.IdleTimeoutError](err)
	_, slow := errors.AsType[*quicgo.HandshakeTimeoutError](err)
	return idle || slow
}

// resolve returns the addresses of addr that our socket can reach, those with
// a session first.
func (t *Transport) resolve(ctx context.Context, addr string) ([]netip.AddrPort, error) {
	name, service, err := net.SplitHostPort(addr)
	if err != nil {
		return nil, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "udp", service)
	if err != nil {
		return nil, err
	}
	ips, err := net.DefaultResolver.LookupIPAddr(ctx, name)
	if err != nil {
		return nil, err
	}
	local := t.socket.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
	t.mu.Lock()
	defer t.mu.Unlock()
	var peers []netip.AddrPort
	for _, found := range ips {
		ip, _ := netip.AddrFromSlice(found.IP)
		ip = ip.Unmap().WithZone(found.Zone)
		if ip.Is4() != local.Is4() && local != netip.IPv6Unspecified() {
			continue
		}
		peer := netip.AddrPortFrom(ip, uint16(port))
		if a := t.dials[route{peer: peer}]; a != nil && a.session != nil {
			peers = slices.Insert(peers, 0, peer)
		} else {
			peers = append(peers, peer)
		}
	}
	if len(peers) == 0 {
		return nil, fmt.Errorf("%s has no address in the IP version of the listening address %s", name, t.Addr())
	}
	return peers, nil
}

// dialRoute opens a stream on the route's session. An old session that fails
// to answer, as when the peer has restarted, is replaced. It is not closed,
// since it may only be slow and other streams may be using it.
func (t *Transport) dialRoute(ctx context.Context, r route, greet greeting) (*conn, error) {
	for {
		a, old, err := t.attemptFor(r)
		if err != nil {
			return nil, err
		}
		select {
		case <-a.done:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if a.err != nil {
			return nil, a.err
		}
		request := a.session.request
		if old {
			request = a.session.requestAgain
		}
		c, err := request(ctx, greet)
		if err == nil || ctx.Err() != nil {
			return c, err
		}
		t.forget(r, a)
		if _, full := errors.AsType[*quicgo.StreamLimitReachedError](err); !old && !full {
			return nil, err
		}
	}
}

// attemptFor returns the route's handshake, starting one if there is none, and
// whether it had already succeeded.
func (t *Transport) attemptFor(r route) (a *attempt, old bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.endpoint.Life.Err() != nil {
		return nil, false, transport.ErrClosed
	}
	if a = t.dials[r]; a == nil {
		a = &attempt{done: make(chan struct{})}
		t.dials[r] = a
		t.tasks.Go(func() { t.runSession(r, a) })
	}
	return a, a.session != nil, nil
}

// runSession is not bound to any caller's context, because callers share it.
func (t *Transport) runSession(r route, a *attempt) {
	config := quicConfig(handshakeSilence)
	config.MaxIncomingStreams = -1 // only the dialler opens streams
	qc, err := t.quic.Dial(t.endpoint.Life, net.UDPAddrFromAddrPort(r.peer), t.endpoint.TLS, config)
	if err != nil {
		t.forget(r, a)
		a.err = err
		close(a.done)
		return
	}
	t.mu.Lock()
	a.session = &session{endpoint: t.endpoint, packets: t.packets, quic: qc}
	t.mu.Unlock()
	close(a.done)
	a.session.keepAlive()
	t.forget(r, a)
}

func (t *Transport) forget(r route, a *attempt) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.dials[r] == a {
		delete(t.dials, r)
	}
}
