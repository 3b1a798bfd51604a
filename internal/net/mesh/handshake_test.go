package mesh

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"math"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

func TestStrangerAtAPeersAddressIsRefusedInBothLogs(t *testing.T) {
	for name, why := range map[string]string{"x": "is answered by host", "c": "disk identity"} {
		inWorld(t, func(w *world) {
			a, _, c := w.trio()
			c.stop()
			stranger := w.node(name, Config{}).at("c").joined()
			pass(20 * time.Second)
			a.wantLog("refused by a peer", why)
			stranger.wantLog("refused a peer", "peer=a", why)
			if n := strings.Count(a.logs.String(), why); n != 1 {
				t.Fatalf("the refusal was logged %d times", n)
			}
		})
	}
}

func TestWrongCredentialsAreRefusedInBothLogs(t *testing.T) {
	for _, doubter := range []int{0, 1} {
		inWorld(t, func(w *world) {
			nodes := []*node{w.node("a", Config{}), w.node("b", through("a"))}
			w.must(errors.Join(nodes[0].open(), nodes[1].open()))
			nodes[doubter].wire.distrust = nodes[1-doubter].cfg.Name
			for _, n := range nodes {
				n.Start(n.recorder)
			}
			wantError(t, nodes[1].outcome(), context.DeadlineExceeded, "wrong certificate")
			nodes[doubter].wantLog("refused a peer", "wrong certificate")
			nodes[1-doubter].wantLog("refused by a peer", "wrong certificate")
			if len(nodes[0].Members()) != 1 {
				t.Fatal("b was admitted")
			}
		})
	}
}

func TestOtherClusterIsRefusedInBothLogs(t *testing.T) {
	inWorld(t, func(w *world) {
		a, x := w.node("a", Config{}).joined(), w.node("x", Config{}).joined()
		w.must(x.learn(a.current().self()))
		x.wantLog("refused by a peer", "belongs to cluster")
		a.wantLog("refused a peer", "belongs to cluster")
		if len(a.Members()) != 1 {
			t.Fatal("x was added")
		}
	})
}

// rawDial sends a hello from a host, changed by edit, and returns the answer.
func rawDial(from, to *node, lane transport.Lane, purpose meshpb.Purpose, edit func(*meshpb.Hello)) (transport.Conn, *meshpb.Hello) {
	conn, err := from.wire.Dial(from.w.Context(), to.addr, lane)
	from.w.must(err)
	mine, theirs := from.hello(from.current(), purpose), new(meshpb.Hello)
	edit(mine)
	from.w.must(errors.Join(writeMessage(conn, mine), readMessage(conn, theirs, maxHelloBytes)))
	if theirs.GetRefusal() == nil {
		from.w.must(writeMessage(conn, &meshpb.Verdict{}))
	}
	return conn, theirs
}

func TestHelloIsChecked(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio()
		if _, got := rawDial(b, a, transport.Log, meshpb.Purpose_PURPOSE_PROBE, func(*meshpb.Hello) {}); got.GetRefusal().GetReason() != meshpb.Reason_REASON_MALFORMED {
			t.Errorf("a probe on the log lane got %v", got.GetRefusal())
		}
		for i, c := range []struct {
			edit func(*meshpb.Hello)
			want meshpb.Reason
		}{
			{func(h *meshpb.Hello) { h.MaxVersion = 9 }, meshpb.Reason_REASON_UNSPECIFIED},
			{func(h *meshpb.Hello) { h.MinVersion, h.MaxVersion = 8, 9 }, meshpb.Reason_REASON_VERSION},
			{func(h *meshpb.Hello) { h.From = nil }, meshpb.Reason_REASON_MALFORMED},
			{func(h *meshpb.Hello) { h.Purpose = 99 }, meshpb.Reason_REASON_MALFORMED},
			{func(h *meshpb.Hello) { h.From.Name = "c" }, meshpb.Reason_REASON_NAME},
			{func(h *meshpb.Hello) { h.Cluster = 0 }, meshpb.Reason_REASON_CLUSTER},
			{func(h *meshpb.Hello) { h.From = a.current().self().encode() }, meshpb.Reason_REASON_IDENTITY},
		} {
			if _, got := rawDial(b, a, transport.Bulk, meshpb.Purpose_PURPOSE_PROBE, c.edit); got.GetRefusal().GetReason() != c.want {
				t.Errorf("case %d: got %v, want %v", i, got.GetRefusal(), c.want)
			}
		}
		a.wantLog("refused a peer", "8 to 9")
	})
}

func TestSilentOrOversizedHelloIsCutOff(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio()
		for sent, want := range map[string]time.Duration{"\x00": a.Mesh.cfg.handshakeTimeout(), "\xff\xff\xff\xff": 0} {
			conn, err := b.wire.Dial(w.Context(), "a", transport.Bulk)
			w.must(err)
			start := time.Now()
			_, err = io.WriteString(conn, sent)
			w.must(err)
			_, _ = io.Copy(io.Discard, conn)
			if took := time.Since(start); took != want {
				t.Errorf("%q was cut off after %v, want %v", sent, took, want)
			}
		}
		a.wantLog("over the limit")
	})
}

// A scriptedConn reads what a peer said, and discards the answers.
type scriptedConn struct {
	io.Reader
	transport.Conn
}

func (c scriptedConn) Read(p []byte) (int, error) { return c.Reader.Read(p) }
func (scriptedConn) Write(p []byte) (int, error)  { return len(p), nil }
func (scriptedConn) Lane() transport.Lane         { return transport.Bulk }
func (scriptedConn) RemoteAddr() string           { return "script" }
func (scriptedConn) VerifyPeer(string) error      { return nil }

// FuzzHandshake plays bytes to both halves of the handshake. Whoever gets
// through must be entitled to.
func FuzzHandshake(f *testing.F) {
	st := &state{id: 1, established: true, founders: []*meshpb.Founder{{Name: "a", Id: 1}, {Name: "b", Id: 2}}, members: map[shard.HostID]record{}}
	st.cluster = clusterOf(st.founders)
	st.put(record{id: 1, name: "a", epoch: 1, addr: "a"})
	st.put(record{id: 2, name: "b", epoch: 5, addr: "b", labels: map[string]string{"zone": "z"}})
	st.put(record{id: 3, name: "c", epoch: 1, addr: "c", removed: true})
	m := &Mesh{cfg: Config{Name: "a"}, id: 1, state: st, active: context.Background(), ready: make(chan struct{})}
	close(m.ready)
	for purpose := range meshpb.Purpose(7) {
		for _, from := range st.members {
			var script bytes.Buffer
			h := m.hello(st, purpose)
			h.From, h.ToName, h.ToId = from.encode(), "a", 1
			if err := errors.Join(writeMessage(&script, h), writeMessage(&script, &meshpb.Verdict{})); err != nil {
				f.Fatal(err)
			}
			f.Add(script.Bytes())
		}
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		m.log = newThrottledLog(slog.New(slog.DiscardHandler))
		h, err := m.answer(t.Context(), scriptedConn{Reader: bytes.NewReader(script)})
		checkOutcome(t, st, h, h.GetPurpose(), err)
		h, err = m.greet(scriptedConn{Reader: bytes.NewReader(script)}, target{name: "b", id: 2}, meshpb.Purpose_PURPOSE_CALLS)
		checkOutcome(t, st, h, meshpb.Purpose_PURPOSE_CALLS, err)
		if err == nil && h.GetFrom().GetId() != 2 {
			t.Fatalf("dialled b, and accepted %v", h)
		}
	})
}

func checkOutcome(t *testing.T, st *state, h *meshpb.Hello, purpose meshpb.Purpose, err error) {
	t.Helper()
	if errors.Is(err, ErrRefused) && (!printable(err.Error()) || len(err.Error()) > 2*maxRefusalBytes) {
		t.Fatalf("a refusal is unfit for a log: %q", err)
	}
	if err != nil {
		return
	}
	from := h.GetFrom()
	entering := purpose == meshpb.Purpose_PURPOSE_FOUND || purpose == meshpb.Purpose_PURPOSE_JOIN
	if checkMember(from) != nil || from.GetId() == 3 || h.GetMinVersion() > maxVersion || h.GetMaxVersion() < minVersion ||
		h.GetCluster() != st.cluster && (!entering || h.GetCluster() != 0) {
		t.Fatalf("accepted %v", h)
	}
}

func TestLargestHelloFits(t *testing.T) {
	name := strings.Repeat("n", maxNameBytes)
	h := &meshpb.Hello{
		Cluster: 1, ToName: name, ToId: 1, Refusal: refuse(1, "%s", strings.Repeat("r", 1<<20)),
		From: &meshpb.Member{Id: 1, Name: name, Epoch: math.MaxUint64, Addr: strings.Repeat("a", maxAddrBytes), Labels: map[string]string{}},
	}
	for i := range maxLabels {
		h.From.Labels[string(rune('A'+i))] = strings.Repeat("v", maxLabelBytes/maxLabels-1)
	}
	for range maxFounders {
		h.FounderNames = append(h.FounderNames, name)
	}
	if proto.Size(h) > maxHelloBytes || (maxRecords+maxFounders)*(proto.Size(h.GetFrom())+32) > maxAdmissionBytes {
		t.Fatalf("a hello takes %d bytes, and a member %d", proto.Size(h), proto.Size(h.GetFrom()))
	}
}
