package snapshotstream

import (
	"context"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/runq"
)

const (
	pingInterval = time.Second
	// silenceLimit tells a dead connection from a busy peer, which still pings.
	silenceLimit = 5 * time.Second
	// farewellLimit bounds the attempt to tell the peer that a transfer is over.
	farewellLimit = time.Second
)

var errSilent = fmt.Errorf("%w: the peer was silent for %v", ErrTimeout, silenceLimit)

// A link is one connection of a transfer. An io.ReadWriteCloser has no
// deadlines, so every timeout works by closing it.
type link struct {
	ctx  context.Context // ends, with a cause, when the link is dropped
	drop context.CancelCauseFunc

	conn    io.ReadWriteCloser
	decoder decoder
	tasks   sync.WaitGroup
}

func newLink(conn io.ReadWriteCloser) *link {
	l := &link{conn: conn, decoder: decoder{from: conn}}
	l.ctx, l.drop = context.WithCancelCause(context.Background())
	l.tasks.Go(func() {
		<-l.ctx.Done()
		_ = conn.Close()
	})
	return l
}

// close drops the link and waits for its tasks.
func (l *link) close() {
	l.drop(ErrClosed)
	l.tasks.Wait()
}

// dropSoonAfter drops the link once ctx has ended and there has been time to
// tell the peer.
func (l *link) dropSoonAfter(ctx context.Context) {
	l.tasks.Go(func() {
		select {
		case <-ctx.Done():
		case <-l.ctx.Done():
			return
		}
		select {
		case <-time.After(farewellLimit):
			l.drop(context.Cause(ctx))
		case <-l.ctx.Done():
		}
	})
}

// receive returns the next message that is not a ping.
func (l *link) receive() (message, error) {
	silence := time.AfterFunc(silenceLimit, func() { l.drop(errSilent) })
	defer silence.Stop()
	for {
		m, err := l.decoder.next()
		if err != nil {
			l.drop(err)
			return m, context.Cause(l.ctx)
		}
		if m.kind != kindPing {
			return m, nil
		}
		silence.Reset(silenceLimit)
	}
}

// send reports whether the message was written. A failure leaves the link
// up, because the peer's last words may still be waiting to be read.
func (l *link) send(encoded []byte) bool {
	_, err := l.conn.Write(encoded)
	return err == nil
}

// pump is the link's only writer once the opening exchange is over. It sends
// whatever next returns, asks again when wake fires, and pings in between.
func (l *link) pump(wake runq.Signal, next func() []byte) {
	ticker := time.NewTicker(pingInterval)
	defer ticker.Stop()
	for l.ctx.Err() == nil {
		encoded := next()
		if encoded == nil {
			select {
			case <-wake:
				continue
			case <-l.ctx.Done():
				return
			case <-ticker.C:
				encoded = encode(nil, kindPing, 0)
			}
		}
		if !l.send(encoded) {
			return
		}
	}
}
