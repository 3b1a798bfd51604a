package mesh

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/memory"
)

// A world is a network and its hosts, in a bubble: time is simulated, and a
// goroutine that outlives Close fails the test.
type world struct {
	*testing.T
	net *memory.Network
}

func inWorld(t *testing.T, f func(w *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { f(&world{t, memory.NewNetwork()}) })
}

// pass lets simulated time go by, and everything come to rest.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

type node struct {
	*Mesh
	*recorder
	w    *world
	cfg  Config
	addr string
	disk *memfs.FS
	logs *logBuffer
	wire *spy
}

// node describes a host with an empty disk, at the address of its name.
func (w *world) node(name string, cfg Config) *node {
	n := &node{w: w, cfg: cfg, addr: name, disk: memfs.New(), logs: &logBuffer{}}
	n.cfg.Name, n.cfg.Dir, n.cfg.Logger = name, "data", slog.New(slog.NewTextHandler(n.logs, nil))
	return n
}

func (n *node) at(addr string) *node {
	n.addr = addr
	return n
}

func (n *node) open() error {
	tr, err := n.w.net.Listen(n.addr)
	n.w.must(err)
	n.wire = &spy{Transport: tr}
	n.cfg.Transport, n.cfg.FS = n.wire, n.disk
	m, err := Open(n.cfg)
	if err != nil {
		return errors.Join(err, tr.Close())
	}
	n.w.Cleanup(func() { n.w.must(m.Close()) })
	n.Mesh, n.recorder = m, &recorder{t: n.w.T, mesh: m, queues: map[shard.HostID]*[3]queue{}, heard: map[shard.HostID]bool{}}
	return nil
}

func (n *node) start() *node {
	n.w.Helper()
	n.w.must(n.open())
	n.Start(n.recorder)
	return n
}

func (n *node) stop() { n.w.must(n.Close()) }

// outcome is what Ready says within a minute.
func (n *node) outcome() error {
	ctx, cancel := context.WithTimeout(n.w.Context(), time.Minute)
	defer cancel()
	return n.Ready(ctx)
}

func (n *node) joined() *node {
	n.w.Helper()
	n.w.must(n.start().outcome())
	return n
}

func (n *node) failure() error {
	select {
	case err := <-n.Failed():
		return err
	case <-time.After(time.Minute):
		return nil
	}
}

func (n *node) member(id shard.HostID) Member {
	for _, m := range n.Members() {
		if m.ID == id {
			return m
		}
	}
	return Member{}
}

func (n *node) wantLog(parts ...string) {
	n.w.Helper()
	synctest.Wait()
	for line := range strings.Lines(n.logs.String()) {
		if !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) }) {
			return
		}
	}
	n.w.Fatalf("no line of %s's log has %q:\n%s", n.cfg.Name, parts, n.logs)
}

// wantReach checks that frames arrive on every lane, with no time passing.
func (n *node) wantReach(to *node) {
	n.w.Helper()
	for _, lane := range frameLanes {
		to.taken()
		n.push(to.ID(), lane, []byte("ping"))
		synctest.Wait()
		if got := to.taken(); len(got) != 1 || got[0] != (delivery{n.ID(), lane, "ping"}) {
			n.w.Fatalf("%s to %s on the %v lane: got %v\n%s", n.cfg.Name, to.cfg.Name, lane, got, n.logs)
		}
	}
}

func founders(names ...string) Config {
	cfg := Config{Founders: map[string]string{}}
	for _, name := range names {
		cfg.Founders[name] = name
	}
	return cfg
}

func through(addrs ...string) Config { return Config{Join: addrs} }

func (w *world) trio() (a, b, c *node) {
	w.Helper()
	cfg := founders("a", "b", "c")
	a, b, c = w.node("a", cfg).start(), w.node("b", cfg).start(), w.node("c", cfg).start()
	w.must(errors.Join(a.outcome(), b.outcome(), c.outcome()))
	pass(time.Second)
	return a, b, c
}

func (w *world) part(a, b *node) {
	w.net.Cut(a.addr, b.addr)
	w.net.Cut(b.addr, a.addr)
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func wantError(t testing.TB, err, kind error, text string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want %v with %q", err, kind, text)
	}
}

type logBuffer struct {
	mu sync.Mutex
	b  bytes.Buffer
}

func (l *logBuffer) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.b.Write(p)
}

func (l *logBuffer) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.b.String()
}

// A spy counts what a transport does, and can make it misbehave.
type spy struct {
	transport.Transport
	mu            sync.Mutex
	dials, writes int
	distrust      string // a name that VerifyPeer refuses
	hang          string // an address whose dials never end
}

func (s *spy) with(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *spy) counts() (dials, writes int) {
	s.with(func() { dials, writes = s.dials, s.writes })
	return dials, writes
}

func (s *spy) Dial(ctx context.Context, addr string, lane transport.Lane) (transport.Conn, error) {
	var hang bool
	s.with(func() { s.dials, hang = s.dials+1, s.hang == addr })
	if hang {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	conn, err := s.Transport.Dial(ctx, addr, lane)
	return spyConn{conn, s}, err
}

func (s *spy) Accept(ctx context.Context) (transport.Conn, error) {
	conn, err := s.Transport.Accept(ctx)
	return spyConn{conn, s}, err
}

type spyConn struct {
	transport.Conn
	s *spy
}

func (c spyConn) Write(p []byte) (int, error) {
	c.s.with(func() { c.s.writes++ })
	return c.Conn.Write(p)
}

func (c spyConn) VerifyPeer(name string) (err error) {
	c.s.with(func() {
		if name == c.s.distrust {
			err = errors.New("wrong certificate")
		}
	})
	return err
}

type delivery struct {
	from  shard.HostID
	lane  transport.Lane
	frame string
}

type queue struct {
	frames [][]byte
	ready  runq.Signal
}

// A recorder is an Endpoint that checks the order of the calls that it gets.
type recorder struct {
	t    *testing.T
	mesh *Mesh

	lock      sync.Mutex
	queues    map[shard.HostID]*[3]queue
	heard     map[shard.HostID]bool
	got       []delivery
	onDeliver func() error
}

func (r *recorder) with(f func()) {
	r.lock.Lock()
	defer r.lock.Unlock()
	f()
}

func (r *recorder) about(peer shard.HostID, f func(*[3]queue)) {
	r.with(func() {
		if r.queues[peer] == nil {
			r.t.Errorf("a call about %v, which is not a peer", peer)
			return
		}
		f(r.queues[peer])
	})
}

func (r *recorder) has(peer shard.HostID) (ok bool) {
	r.with(func() { ok = r.queues[peer] != nil })
	return ok
}

func (r *recorder) AddPeer(peer shard.HostID) {
	if r.has(peer) || r.mesh.ClusterID() == 0 {
		r.t.Errorf("%v was added twice, or too early", peer)
	}
	r.with(func() {
		r.queues[peer] = &[3]queue{{ready: runq.NewSignal()}, {ready: runq.NewSignal()}, {ready: runq.NewSignal()}}
	})
}

func (r *recorder) RemovePeer(peer shard.HostID) {
	r.about(peer, func(*[3]queue) { delete(r.queues, peer) })
}

func (r *recorder) Live(peer shard.HostID) (live bool) {
	r.about(peer, func(*[3]queue) { live = r.heard[peer] })
	return live
}

func (r *recorder) hear(peer shard.HostID, live bool) { r.with(func() { r.heard[peer] = live }) }

func (r *recorder) Outgoing(peer shard.HostID, lane transport.Lane) (c <-chan struct{}) {
	r.about(peer, func(q *[3]queue) { c = q[lane].ready })
	return c
}

func (r *recorder) push(peer shard.HostID, lane transport.Lane, payload []byte) {
	r.about(peer, func(q *[3]queue) {
		q[lane].frames = append(q[lane].frames, payload)
		q[lane].ready.Notify()
	})
}

func (r *recorder) NextFrame(peer shard.HostID, lane transport.Lane, spare []byte) (frame []byte) {
	r.about(peer, func(q *[3]queue) {
		if frames := q[lane].frames; len(frames) > 0 {
			frame = append(append(spare[:0], make([]byte, FrameHeaderBytes)...), frames[0]...)
			q[lane].frames = frames[1:]
		}
	})
	return frame
}

func (r *recorder) Deliver(peer shard.HostID, lane transport.Lane, frame []byte) error {
	var hook func() error
	r.about(peer, func(*[3]queue) { r.got, hook = append(r.got, delivery{peer, lane, string(frame)}), r.onDeliver })
	if hook != nil {
		return hook()
	}
	return nil
}

func (r *recorder) taken() (got []delivery) {
	r.with(func() { got, r.got = r.got, nil })
	return got
}

// ServeBulk names the peer, and then echoes.
func (r *recorder) ServeBulk(peer shard.HostID, conn io.ReadWriteCloser) {
	_, _ = io.Copy(conn, io.MultiReader(strings.NewReader(peer.String()), conn))
}
