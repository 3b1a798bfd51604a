package quic

import (
	"errors"
	"log/slog"
	"testing"
	"time"

	quicgo "github.com/quic-go/quic-go"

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
	return c.(*conn)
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
