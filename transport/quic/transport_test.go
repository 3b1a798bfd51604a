package quic

import (
	"bytes"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"testing"
	"time"

	quicgo "github.com/quic-go/quic-go"
	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/internal/net/peerlink"
	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
)

func listen(t *testing.T, addr string, key []byte) *Transport {
	t.Helper()
	id, err := identity.FromKey(key)
	if err != nil {
		t.Fatal(err)
	}
	tr, err := Config{Logger: slog.New(slog.DiscardHandler)}.Listen(addr, id)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { tr.Close() })
	return tr
}

func dial(t *testing.T, from, to *Transport, lane transport.Lane) *conn {
	t.Helper()
	c, err := from.Dial(t.Context(), to.Addr(), lane)
	if err != nil {
		t.Fatal(err)
	}
	if split, ok := c.(*splitConn); ok {
		return split.conn
	}
	return c.(*conn)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func connect(t *testing.T, from, to *Transport, lane transport.Lane) (dialled, accepted transport.Conn) {
	t.Helper()
	dialled, err := from.Dial(t.Context(), to.Addr(), lane)
	must(t, err)
	accepted, err = to.Accept(t.Context())
	must(t, err)
	return dialled, accepted
}

// pass sends random bytes, and requires that they arrive.
func pass(t *testing.T, from, to transport.Conn, size int) {
	t.Helper()
	sent, got := make([]byte, size), make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(sent)
	defer time.AfterFunc(time.Minute, func() { from.Close(); to.Close() }).Stop()
	var writing errgroup.Group
	writing.Go(func() error {
		_, err := from.Write(sent)
		return err
	})
	_, err := io.ReadFull(to, got)
	must(t, errors.Join(err, writing.Wait()))
	if !bytes.Equal(got, sent) {
		t.Fatal("the bytes changed on their way")
	}
}

func TestOnlyBulkHasItsOwnConnection(t *testing.T) {
	key := identity.GenerateKey()
	a, b := listen(t, "127.0.0.1:0", key), listen(t, "127.0.0.1:0", key)
	control, log, bulk := dial(t, a, b, transport.Control), dial(t, a, b, transport.Log), dial(t, a, b, transport.Bulk)
	if control.session != log.session || bulk.session == log.session {
		t.Errorf("sessions: control %p, log %p, bulk %p", control.session, log.session, bulk.session)
	}
}

// The dial's own limit is shorter than the idle timeout, so it succeeds only
// if it leaves the dead connection behind.
func TestDialAfterACrashLeavesTheDeadConnection(t *testing.T) {
	key, other := identity.GenerateKey(), identity.GenerateKey()
	a, b := listen(t, "127.0.0.1:0", key), listen(t, "127.0.0.1:0", key)
	crash := func(newKey []byte) {
		b.quic.Close() // tells peers nothing
		b.Close()
		b = listen(t, b.Addr(), newKey)
	}

	before := dial(t, a, b, transport.Log)
	crash(key)
	_, _ = before.Write(make([]byte, 1000))
	_, err := before.Read(make([]byte, 1))
	if _, reset := errors.AsType[*quicgo.StatelessResetError](err); !reset {
		t.Errorf("a write to a restarted peer drew %v, not a reset", err)
	}

	// With another first key, the peer's resets are not recognised.
	a = listen(t, "127.0.0.1:0", append(key[:len(key):len(key)], other...))
	before = dial(t, a, b, transport.Control)
	crash(append(other, key...))
	if dial(t, a, b, transport.Control).session == before.session {
		t.Error("the dead session was reused")
	}
}

func TestHandshakeSlotsAreBoundedAndReturned(t *testing.T) {
	key := identity.GenerateKey()
	a, b := listen(t, "127.0.0.1:0", key), listen(t, "127.0.0.1:0", key)
	b.handshakes.Add(peerlink.MaxHandshakes - 1)
	dial(t, a, b, transport.Log)
	stranger := listen(t, "127.0.0.1:0", identity.GenerateKey())
	if _, err := stranger.Dial(t.Context(), b.Addr(), transport.Log); err == nil {
		t.Error("a stranger got in")
	}
	for deadline := time.Now().Add(10 * time.Second); b.handshakes.Load() != peerlink.MaxHandshakes-1; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%d slots are taken", b.handshakes.Load())
		}
	}
	// This comes last: a refused handshake has more packets on their way, and one
	// of them would take a slot that was freed now.
	b.handshakes.Add(1)
	if _, err := a.Dial(t.Context(), b.Addr(), transport.Bulk); err == nil {
		t.Error("a handshake past the limit succeeded")
	}
}
