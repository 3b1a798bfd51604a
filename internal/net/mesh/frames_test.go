package mesh

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(b)
	return b
}

func TestFramesOfEverySizeArriveInOrder(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio()
		for lane, limit := range frameLimits {
			lane := transport.Lane(lane)
			var want []delivery
			for _, size := range []int{0, 1, readBufferBytes, readBufferBytes + 1, 7, maxKeptBytes, limit, 100_000, 3} {
				frame := noise(size)
				a.push(b.ID(), lane, frame)
				want = append(want, delivery{a.ID(), lane, string(frame)})
			}
			synctest.Wait()
			if !slices.Equal(b.taken(), want) {
				t.Fatalf("frames on the %v lane differ", lane)
			}
		}
		a.push(b.ID(), transport.Control, make([]byte, MaxControlFrameBytes+1))
		a.wantLog("dropped an oversized frame")
		a.wantReach(b)
	})
}

func TestRestartedPeerIsReachedAtOnce(t *testing.T) {
	inWorld(t, func(w *world) {
		a, _, c := w.trio()
		for _, addr := range []string{"new", "newer"} {
			// a sees no connection close, and any dial of the old address hangs.
			w.part(a, c)
			a.wire.with(func() { a.wire.hang = c.addr })
			if addr == "newer" {
				a.Redial(c.ID())
			}
			c.stop()
			pass(time.Second)
			c.at(addr).start()
			pass(minBackoff)
			a.wantReach(c)
			c.wantReach(a)
		}
	})
}

func TestDeadPeersFramesAreDropped(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		a.wantReach(b) // connects the bulk lane
		c.stop()
		pass(time.Minute)
		before, _ := a.wire.counts()
		for range 100 {
			a.push(c.ID(), transport.Log, []byte("stale"))
		}
		a.wantReach(b)
		pass(10 * time.Second)
		if after, _ := a.wire.counts(); after-before != 2*20 {
			t.Fatalf("%d dials in 10 s, want two a second on each lane", after-before)
		}
		c.start()
		pass(minBackoff)
		if got := c.taken(); len(got) != 0 {
			t.Fatalf("got %v", got)
		}
		a.wantReach(c)
	})
}

func TestIdleMeshIsSilent(t *testing.T) {
	inWorld(t, func(w *world) {
		a, _, _ := w.trio()
		dials, writes := a.wire.counts()
		ops := a.disk.Ops()
		pass(time.Hour)
		if d, w := a.wire.counts(); d != dials || w != writes || a.disk.Ops() != ops {
			t.Fatalf("%d dials, %d writes and %d file operations", d-dials, w-writes, a.disk.Ops()-ops)
		}
	})
}

func TestBlockedDeliverHoldsUpOnlyItsLaneAndItsSuccessor(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		resume := make(chan struct{})
		b.with(func() { b.onDeliver = func() error { <-resume; return nil } })
		for range 8 {
			a.push(b.ID(), transport.Log, make([]byte, 1<<20))
		}
		synctest.Wait()
		b.with(func() { b.onDeliver, b.got = nil, nil })
		a.wantReach(c)
		c.wantReach(b)

		a.Redial(b.ID())
		pass(time.Second)
		a.push(b.ID(), transport.Log, []byte("log"))
		a.push(b.ID(), transport.Control, []byte("control"))
		synctest.Wait()
		early := b.taken()
		close(resume)
		synctest.Wait()
		if late := b.taken(); len(early) != 1 || early[0].frame != "control" || len(late) == 0 || late[len(late)-1].frame != "log" {
			t.Fatalf("%d frames before Deliver returned, and %d after", len(early), len(late))
		}
	})
}

func TestBadFrameClosesTheConnection(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio()
		b.with(func() { b.onDeliver = func() error { return errors.New("gibberish") } })
		before, _ := a.wire.counts()
		a.push(b.ID(), transport.Log, []byte("x"))
		b.wantLog("closed a peer's connection", "gibberish")
		if after, _ := a.wire.counts(); after != before+1 {
			t.Fatalf("%d new dials", after-before)
		}
		b.with(func() { b.onDeliver = nil })
		a.wantReach(b)
	})
}

func TestOversizedFrameIsRefusedByItsHeader(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio()
		conn, _ := rawDial(a, b, transport.Control, meshpb.Purpose_PURPOSE_FRAMES, func(h *meshpb.Hello) {
			h.From.Id, h.From.Name = 7, "x"
		})
		_, err := conn.Write(binary.BigEndian.AppendUint32(nil, MaxControlFrameBytes+1))
		w.must(err)
		b.wantLog("closed a peer's connection", "over the limit")
	})
}

func TestBulkConnection(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio()
		ctx, cancel := context.WithCancel(w.Context())
		conn, err := a.DialBulk(ctx, b.ID())
		w.must(err)
		cancel()
		_, err = io.WriteString(conn, "!")
		w.must(err)
		got := make([]byte, 17)
		if _, err := io.ReadFull(conn, got); err != nil || string(got) != a.ID().String()+"!" {
			t.Fatalf("read %q, %v", got, err)
		}
		w.must(b.Expel(a.ID()))
		if _, err := conn.Read(got); err == nil {
			t.Fatal("the connection outlived the expulsion")
		}
		c.stop()
		_, err = b.DialBulk(w.Context(), c.ID())
		wantError(t, err, ErrUnreachable, `host "c"`)
	})
}

// A relay is an Endpoint that allocates nothing.
type relay struct {
	*recorder
	outgoing, ready, delivered runq.Signal
	frame                      []byte
}

func (r *relay) Outgoing(_ shard.HostID, lane transport.Lane) <-chan struct{} {
	if lane != transport.Log {
		return nil
	}
	return r.outgoing
}

func (r *relay) NextFrame(_ shard.HostID, lane transport.Lane, _ []byte) []byte {
	if lane != transport.Log || len(r.ready) == 0 {
		return nil
	}
	<-r.ready
	return r.frame
}

func (r *relay) Deliver(shard.HostID, transport.Lane, []byte) error {
	r.delivered.Notify()
	return nil
}

func TestFramesAllocateNothing(t *testing.T) {
	for _, size := range []int{100, 200_000} {
		inWorld(t, func(w *world) {
			var relays []*relay
			for _, name := range []string{"a", "b"} {
				n := w.node(name, founders("a", "b"))
				w.must(n.open())
				relays = append(relays, &relay{n.recorder, runq.NewSignal(), runq.NewSignal(), runq.NewSignal(), make([]byte, size)})
				n.Start(relays[len(relays)-1])
			}
			pass(time.Minute)
			if allocs := testing.AllocsPerRun(200, func() {
				relays[0].ready.Notify()
				relays[0].outgoing.Notify()
				<-relays[1].delivered
			}); allocs != 0 {
				t.Fatalf("%v allocations for a frame of %d bytes", allocs, size)
			}
		})
	}
}

// FuzzFrames checks that the frames read are exactly the bytes sent.
func FuzzFrames(f *testing.F) {
	f.Add([]byte("\x00\x00\x00\x01a\x00\x00\x00\x00\x00\x00\x00\x05ab"))
	f.Add([]byte("\xff\xff\xff\xff"))
	f.Add([]byte("\x00\x01\x00\x01a"))
	f.Fuzz(func(t *testing.T, stream []byte) {
		const limit = 2 * readBufferBytes
		frames := newFrameReader(iotest.HalfReader(bytes.NewReader(stream)), limit)
		for {
			frame, err := frames.next()
			whole := len(stream) >= 4 && int64(binary.BigEndian.Uint32(stream)) <= int64(min(limit, len(stream)-4))
			if whole != (err == nil) {
				t.Fatalf("whole frame: %v, error: %v", whole, err)
			}
			if !whole {
				return
			}
			end := 4 + binary.BigEndian.Uint32(stream)
			if !bytes.Equal(frame, stream[4:end]) {
				t.Fatal("the frame differs")
			}
			stream = stream[end:]
		}
	})
}
