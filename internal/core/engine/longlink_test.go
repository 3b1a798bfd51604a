package engine_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

const (
	// wireBytes is what one connection carries in a tick.
	wireBytes = 8 << 10
	// largeBytes takes a connection several times the wait for a reply.
	largeBytes = 80 * wireBytes
)

// wires are long links. Each lane is a connection with its own rate, and takes the next
// frame when it has sent the last. A frame arrives in the tick after it was sent.
type wires struct {
	cluster *cluster
	all     map[wireID]*wire
	// lose sees each frame as it is sent, and may have it dropped.
	lose func(id wireID, f *codec.Frame) bool
}

type wireID struct {
	from, to *host
	lane     transport.Lane
}

type wire struct {
	// freeAt is when it has sent all that it took, in ticks times wireBytes.
	freeAt, carried int
	frames          []timedFrame
}

type timedFrame struct {
	arrives int
	data    []byte
}

func (ws *wires) carry(from, to *host, lane transport.Lane) (carried bool) {
	c, id := ws.cluster, wireID{from, to, lane}
	if ws.all[id] == nil {
		ws.all[id] = new(wire)
	}
	w := ws.all[id]
	for from.up() && w.freeAt < (c.ticks+1)*wireBytes {
		frame := from.NextFrame(to.id, lane, nil)
		if frame == nil {
			break
		}
		frame, carried = frame[engine.FramePrefixBytes:], true
		w.freeAt, w.carried = max(w.freeAt, c.ticks*wireBytes)+len(frame), w.carried+len(frame)
		var f codec.Frame
		if c.must(f.Decode(frame, from.id, to.id)); ws.lose == nil || !ws.lose(id, &f) {
			w.frames = append(w.frames, timedFrame{w.freeAt/wireBytes + 1, frame})
		}
	}
	for ; len(w.frames) > 0 && w.frames[0].arrives <= c.ticks; w.frames, carried = w.frames[1:], true {
		if c.joined(from, to) {
			c.must(to.Deliver(from.id, lane, w.frames[0].data))
		}
	}
	return carried
}

// copies returns how many times largeBytes have gone from one host to another.
func (ws *wires) copies(from, to *host) int {
	return (ws.all[wireID{from, to, transport.Log}].carried + ws.all[wireID{from, to, transport.Bulk}].carried) / largeBytes
}

// newDistantCluster has shards 1 to 3 on hosts a, b and c, led by a.
func newDistantCluster(t *testing.T, hosts int, clusterLevel uint32) *cluster {
	cl := newCluster(t, hosts, func(c *engine.Config) {
		c.Level, c.PieceBytes, c.LogBytes = func() uint32 { return clusterLevel }, 1<<10, 64<<20
	})
	cl.create(plain, 1, 3, cl.hosts[:3]...)
	cl.wires = &wires{cluster: cl, all: map[wireID]*wire{}}
	cl.tick(12 * timeout) // since the links were short until now
	return cl
}

func eachLevel(t *testing.T, test func(t *testing.T, clusterLevel uint32)) {
	for _, l := range []uint32{level.First, level.Max} {
		t.Run(fmt.Sprint("level ", l), func(t *testing.T) { test(t, l) })
	}
}

// ticksFor returns how long some calls take to succeed.
func (c *cluster) ticksFor(calls ...*engine.Call) int {
	c.t.Helper()
	began := c.ticks
	for _, call := range calls {
		c.within(100*timeout, "the call has an outcome", call.Done)
		c.result(call)
	}
	return c.ticks - began
}

func TestASlowWriteIsSentAndLoggedOnce(t *testing.T) {
	eachLevel(t, func(t *testing.T, clusterLevel uint32) {
		for _, path := range []string{"follower", "stranger", "relay"} {
			cl := newDistantCluster(t, 4, clusterLevel)
			a, b, c := cl.abc()
			front := map[string]*host{"follower": b, "stranger": cl.hosts[3], "relay": cl.hosts[3]}[path]
			if path == "relay" {
				cl.sever(front, a, c)
				cl.tick(2 * timeout)
			}
			front.write(1)
			before := a.status(1)
			cl.ticksFor(front.startWrite(1, largeBytes))
			cl.tick(10 * timeout)
			if after := a.status(1); after.Last != before.Last+1 || after.Term != before.Term {
				t.Errorf("through a %s, the log went from %d in term %d to %d in term %d", path, before.Last, before.Term, after.Last, after.Term)
			}
			for id := range cl.wires.all {
				if n := cl.wires.copies(id.from, id.to); n > 1 {
					t.Fatalf("through a %s, %v sent %v the write %d times", path, id.from, id.to, n)
				}
			}
		}
	})
}

func TestALeaderLogsOneOfTheAttemptsInFlight(t *testing.T) {
	cl := newDistantCluster(t, 3, level.Max)
	a := cl.hosts[0]
	last := a.status(1).Last
	var calls []*engine.Call
	for _, h := range []*host{a, a, cl.hosts[1], cl.hosts[2]} {
		size := largeBytes / 8
		if len(calls) == 0 {
			a.startWrite(1, largeBytes) // keeps the first attempt in flight
		}
		calls = append(calls, h.submit(1, codec.OpWrite, make([]byte, size), &engine.Detail{ID: shard.RequestID{Client: 7, Seq: 1}}))
	}
	cl.ticksFor(calls...)
	for _, call := range calls {
		if got := cl.result(call); got != cl.result(calls[0]) || got.Count != 2 {
			t.Errorf("an attempt got %v", got)
		}
	}
	if got := a.status(1).Last; got != last+2 {
		t.Errorf("two writes took %d entries", got-last)
	}
}

func TestALeaderMistakesNoOtherWriteForAnAttemptInFlight(t *testing.T) {
	cl := newDistantCluster(t, 3, level.Max)
	a, b, c := cl.abc()
	var calls []*engine.Call
	for _, id := range []shard.RequestID{{Client: 7, Seq: 1}, {Client: 8, Seq: 1}, {Client: 7, Seq: 2}} {
		calls = append(calls, a.submit(1, codec.OpWrite, make([]byte, wireBytes), &engine.Detail{ID: id}))
	}
	cl.ticksFor(calls...)
	cl.agree(1, uint64(len(calls)), a, b, c)
}

func TestARelayedWriteWhoseLeaderIsLostHasAnUnknownOutcome(t *testing.T) {
	cl := newCluster(t, 4)
	a, b, c := cl.abc()
	front := cl.hosts[3]
	cl.create(plain, 1, 1, a, b, c)
	cl.sever(front, a, c)
	cl.tick(2 * timeout)
	front.write(1)

	cl.loseReply = func(*codec.Reply) bool { return true }
	ctx, leave := context.WithCancel(t.Context())
	call := new(engine.Call)
	front.Submit(ctx, call, 1, codec.OpWrite, nil, nil)
	cl.settle()
	cl.agree(1, 2, a)
	cl.loseReply = nil
	a.crash()
	c.crash()
	cl.tick(3 * timeout)
	leave()
	if _, err := call.Wait(); !errors.Is(err, shard.ErrOutcomeUnknown) {
		t.Errorf("a write that ran ended with %v", err)
	}
}

func TestSmallWritesDoNotWaitForAnotherShard(t *testing.T) {
	for name, load := range map[string]func(a, b *host) []*engine.Call{
		"a large write": func(a, _ *host) []*engine.Call { return []*engine.Call{a.startWrite(1, largeBytes)} },
		"a forwarded one": func(_, b *host) []*engine.Call {
			return []*engine.Call{b.startWrite(1, 8), b.startWrite(1, largeBytes), b.startWrite(1, 8)}
		},
		"many middling ones": func(_, b *host) (calls []*engine.Call) {
			for range largeBytes / 512 {
				calls = append(calls, b.startWrite(1, 512))
			}
			return calls
		},
	} {
		t.Run(name, func(t *testing.T) {
			cl := newDistantCluster(t, 3, level.Max)
			a, b, _ := cl.abc()
			// The second write is itself on the bulk lane, where it takes turns.
			probe := func() [2]int {
				return [2]int{cl.ticksFor(b.startWrite(2, 8)), cl.ticksFor(a.startWrite(3, wireBytes))}
			}
			quiet, calls, probes := probe(), load(a, b), 0
			for cl.tick(1); !calls[len(calls)-1].Done() && probes < 100; probes++ {
				if took := probe(); took[0] > 2*quiet[0] || took[1] > 3*quiet[1] {
					t.Fatalf("writes took %d ticks, and %d on a quiet link", took, quiet)
				}
			}
			for i, call := range calls {
				if got := cl.result(call).Count; got != uint64(i+1) {
					t.Fatalf("write %d ran as number %d", i+1, got)
				}
			}
			if probes < 5 || cl.wires.copies(a, b) != 1 || cl.wires.copies(b, a) > 1 {
				t.Errorf("%d probes ran beside %d copies from the leader and %d to it", probes, cl.wires.copies(a, b), cl.wires.copies(b, a))
			}
		})
	}
}

// Items that are still on the bulk lane when a link becomes short must not be overtaken.
func TestWritesKeepTheirOrderWhileLinksChangeBetweenLongAndShort(t *testing.T) {
	cl := newDistantCluster(t, 3, level.Max)
	a, b, c := cl.abc()
	// A write that overtook another would be refused and sent again, which the results would not show.
	cl.wires.lose = func(_ wireID, f *codec.Frame) bool {
		for _, r := range f.Replies {
			if r.Code != codec.CodeOK {
				t.Fatalf("a write was refused: %+v", r)
			}
		}
		return false
	}
	var calls []*engine.Call
	for range 60 {
		for _, h := range cl.hosts {
			h.SetLinksLong(cl.random.IntN(2) == 0)
		}
		cl.tick(1)
		for range 2 {
			calls = append(calls, b.startWrite(1, []int{8, 600, 2 * wireBytes}[cl.random.IntN(3)]))
		}
		cl.settle()
	}
	cl.ticksFor(calls...)
	for i, call := range calls {
		if got := cl.result(call).Count; got != uint64(i+1) {
			t.Fatalf("write %d ran as number %d", i+1, got)
		}
	}
	cl.agree(1, uint64(len(calls)), a, b, c)
	for _, lane := range []transport.Lane{transport.Log, transport.Bulk} {
		if n := cl.wires.all[wireID{b, a, lane}].carried; n < 10*wireBytes {
			t.Errorf("lane %d carried only %d bytes", lane, n)
		}
	}
}

// The write takes effect once, whichever end of it is frozen or restarted, and whenever.
func TestALargeWriteOutlastsAPeersFaultAtAnyTime(t *testing.T) {
	faults := map[string]func(cl *cluster, h *host){
		"restart": func(_ *cluster, h *host) { h.restart() },
		"silence": func(cl *cluster, h *host) {
			cl.sever(h)
			cl.tick(3 * timeout)
			cl.heal()
		},
	}
	const size = 4 * wireBytes
	for name, fault := range faults {
		for _, victim := range []int{0, 2} { // the leader, and the follower that does not forward
			t.Run(fmt.Sprint(name, " of host ", victim), func(t *testing.T) {
				cl := newDistantCluster(t, 3, level.Max)
				a, b, c := cl.abc()
				quiet, writes := cl.ticksFor(b.startWrite(1, size)), uint64(1)
				for delay := range quiet {
					cl.result(b.submit(1, codec.OpTransfer, nil, &engine.Detail{Index: uint64(a.id)}))
					call := b.startWrite(1, size)
					cl.tick(delay)
					fault(cl, cl.hosts[victim])
					cl.ticksFor(call)
					writes++
					cl.agree(1, writes, a, b, c)
				}
			})
		}
	}
}

// Whichever frame of a large write is lost, the write is late only by the time to
// notice that and to send it again.
func TestALargeWriteRecoversFromTheLossOfAnyFrame(t *testing.T) {
	eachLevel(t, func(t *testing.T, clusterLevel uint32) {
		cl := newDistantCluster(t, 3, clusterLevel)
		a, b, c := cl.abc()
		cl.sever(c)
		cl.tick(2 * timeout)
		const size = 2 * wireBytes
		quiet, writes := cl.ticksFor(b.startWrite(1, size)), uint64(1)
		for victim, lost := 0, true; lost; victim++ {
			cl.awaitSleep()
			seen := 0
			lost = false
			cl.wires.lose = func(id wireID, f *codec.Frame) bool {
				if id.lane == transport.Control || id.from == c || id.to == c {
					return false
				}
				seen++
				lost = lost || seen == victim+1
				return seen == victim+1
			}
			if took := cl.ticksFor(b.startWrite(1, size), b.startWrite(1, 8)); took > 2*quiet+3*timeout {
				t.Errorf("without frame %d the write took %d ticks, and otherwise %d", victim, took, quiet)
			}
			writes += 2
		}
		cl.agree(1, writes, a, b)
	})
}

func TestARepeatedFrameDoesNotRepeatALargeRequest(t *testing.T) {
	cl := newDistantCluster(t, 3, level.Max)
	a, b, _ := cl.abc()
	last := a.status(1).Last
	request := codec.AppendRequest(nil, &codec.Request{Shard: 1, Op: codec.OpWrite, Command: codec.Command{
		ID: shard.RequestID{Client: 7, Seq: 1}, Data: bytes.Repeat([]byte{1}, 100),
	}})
	header := func(sequence uint64) []byte {
		return codec.AppendHeader(nil, codec.Header{Epoch: 1, ToEpoch: 1, Sequence: sequence})
	}
	for i := range uint64(3) {
		piece := codec.Piece{Shard: 1, Item: 9, Size: uint64(len(request)), Data: request}
		cl.must(a.Deliver(b.id, transport.Bulk, codec.AppendPiece(header(1000+i), piece)))
		cl.must(a.Deliver(b.id, transport.Log, codec.AppendPlaceholder(header(1000), codec.Placeholder{Shard: 1, Item: 9})))
		cl.tick(timeout)
	}
	if got := a.status(1).Last; got != last+1 {
		t.Errorf("the request arrived %d times", got-last)
	}
}

func TestPeersShareTheMemoryForLargeItems(t *testing.T) {
	const size = 1 << 20
	cl := newCluster(t, 3, func(c *engine.Config) { c.MemoryBytes = 7 * size }) // half of it holds three items
	a, b, c := cl.abc()
	cl.create(plain, 1, 3, a)
	request := func(from *host, id shard.ID) []byte {
		return codec.AppendRequest(nil, &codec.Request{Shard: id, Op: codec.OpWrite, Command: codec.Command{
			ID: shard.RequestID{Client: uint64(from.id), Seq: 1}, Data: make([]byte, size),
		}})
	}
	// Each peer begins an item for each shard before either ends one.
	for half := range 2 {
		for _, from := range []*host{b, c} {
			header := codec.Header{Epoch: 1, ToEpoch: 1, Sequence: uint64(1000 + half)}
			pieces, placeholders := codec.AppendHeader(nil, header), codec.AppendHeader(nil, header)
			for id := shard.ID(1); id <= 3; id++ {
				item := request(from, id)
				pieces = codec.AppendPiece(pieces, codec.Piece{
					Shard: id, Item: uint64(id), Size: uint64(len(item)), Offset: uint64(half * 100), Data: [][]byte{item[:100], item[100:]}[half],
				})
				placeholders = codec.AppendPlaceholder(placeholders, codec.Placeholder{Shard: id, Item: uint64(id)})
			}
			cl.must(a.Deliver(from.id, transport.Bulk, pieces))
			if half == 1 {
				cl.must(a.Deliver(from.id, transport.Log, placeholders))
				cl.tick(1)
			}
		}
	}
	// All of b's arrive, and only the first of c's.
	for id, writes := range []uint64{2, 1, 1} {
		cl.agree(shard.ID(id+1), writes, a)
	}
}
