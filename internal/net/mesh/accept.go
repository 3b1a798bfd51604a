package mesh

import (
	"context"
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/transport"
)

// maxHandshakes bounds the accepted connections that have not said who they are.
const maxHandshakes = 256

func (m *Mesh) acceptLoop() {
	handshakes := make(chan struct{}, maxHandshakes)
	var retry retryDelay
	for {
		conn, err := m.cfg.Transport.Accept(m.open)
		if errors.Is(err, transport.ErrClosed) {
			m.fail(fmt.Errorf("accepting peers: %w", err))
			return
		}
		if err != nil {
			if !retry.wait(m.open, nil) {
				return
			}
			m.log.warn("", "cannot accept peers", "err", err)
			continue
		}
		retry = retryDelay{}
		handshakes <- struct{}{} // each one ends in time, and at Close
		if !m.running.Go(func() { m.serve(conn, handshakes) }) {
			_ = conn.Close()
			return
		}
	}
}

// serve runs one accepted connection to its end.
func (m *Mesh) serve(conn transport.Conn, handshakes <-chan struct{}) {
	var theirs *meshpb.Hello
	agreed := m.current().agreed
	ctx, cancel := context.WithTimeout(m.open, m.cfg.handshakeTimeout())
	err := guard(ctx, conn, func() (err error) {
		theirs, err = m.answer(ctx, conn)
		return err
	})
	cancel()
	<-handshakes
	if err != nil {
		return
	}
	defer func() { _ = conn.Close() }()
	switch theirs.GetPurpose() {
	case meshpb.Purpose_PURPOSE_FOUND:
		m.founding.hear(theirs)
	case meshpb.Purpose_PURPOSE_JOIN:
		m.serveJoin(conn, theirs)
	default:
		m.servePeer(conn, theirs, agreed)
	}
}

// servePeer serves a member of the cluster, adding it if it is new here.
func (m *Mesh) servePeer(conn transport.Conn, theirs *meshpb.Hello, agreed level.Versions) {
	from := recordOf(theirs.GetFrom())
	if m.meet(theirs) != nil {
		return
	}
	p := m.peer(from.id)
	if p == nil {
		return
	}
	l, err := p.adopt(conn, from.epoch, agreed)
	if err != nil {
		return
	}
	defer l.end()
	for _, wake := range p.wake {
		wake.Notify()
	}
	switch theirs.GetPurpose() {
	case meshpb.Purpose_PURPOSE_FRAMES:
		err = p.receive(l)
	case meshpb.Purpose_PURPOSE_CALLS:
		err = p.serveCalls(l)
	case meshpb.Purpose_PURPOSE_BULK:
		m.endpoint.ServeBulk(p.id, l)
	default:
	}
	if errors.Is(err, errMalformed) || errors.Is(err, errUndelivered) {
		m.log.warn(p.name, "closed a peer's connection", "peer", p.name, "lane", conn.Lane(), "err", err)
	}
}
