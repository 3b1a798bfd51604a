package transporttest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/rafthost/raft-host/transport"
)

var lanes = []transport.Lane{transport.Control, transport.Log, transport.Bulk}

// Run checks a transport, in subtests of t.
//
// listen returns a new transport that can reach, and trusts, the others that
// it returned. Given the empty string it picks an unused address. Otherwise it
// listens at addr, which is the Addr of a transport that has been closed.
//
// Each subtest checks for leaked goroutines, so do not run it in parallel
// with other tests.
func Run(t *testing.T, listen func(addr string) (transport.Transport, error)) {
	for _, check := range []struct {
		name string
		run  func(*fixture)
	}{
		{"OrderWithinALane", orderWithinALane},
		{"ManyConnections", manyConnections},
		{"BackPressure", backPressure},
		{"StalledLaneDelaysNoOther", stalledLaneDelaysNoOther},
		{"CloseDeliversWhatWasWritten", closeDeliversWhatWasWritten},
		{"CloseUnblocks", closeUnblocks},
		{"WriteToAClosedPeerFails", writeToAClosedPeerFails},
		{"Cancellation", cancellation},
		{"PeerRestart", peerRestart},
		{"TransportClose", transportClose},
	} {
		t.Run(check.name, func(t *testing.T) {
			before := goleak.IgnoreCurrent()
			t.Cleanup(func() { goleak.VerifyNone(t, before) })
			f := &fixture{T: t, ctx: t.Context(), open: listen}
			f.a, f.b = f.listen(""), f.listen("")
			check.run(f)
		})
	}
}

func orderWithinALane(f *fixture) {
	var results []<-chan error
	for _, lane := range lanes {
		x, y := f.connect(f.a, f.b, lane)
		for side, ends := range [][2]transport.Conn{{x, y}, {y, x}} {
			source := rand.NewChaCha8([32]byte{byte(lane), byte(side)})
			data := make([]byte, 1<<20)
			_, _ = source.Read(data)
			results = append(results,
				start(func() error { return writeInPieces(ends[0], data, rand.New(source)) }),
				start(func() error {
					got := make([]byte, len(data))
					if _, err := io.ReadFull(ends[1], got); err != nil || bytes.Equal(got, data) {
						return err
					}
					return fmt.Errorf("the %v lane changed its bytes", lane)
				}))
		}
	}
	for _, result := range results {
		f.must("transfer", f.await("a transfer", result))
	}
}

// writeInPieces reuses one buffer, to catch a Write that keeps its argument.
func writeInPieces(w io.Writer, data []byte, random *rand.Rand) error {
	buf := make([]byte, 1<<17)
	for len(data) > 0 {
		n := copy(buf[:random.IntN(1<<random.IntN(18))], data)
		if _, err := w.Write(buf[:n]); err != nil {
			return err
		}
		data = data[n:]
	}
	return nil
}

func manyConnections(f *fixture) {
	var pairs [][2]transport.Conn
	for range 300 {
		x, y := f.connect(f.a, f.b, transport.Bulk)
		pairs = append(pairs, [2]transport.Conn{x, y})
	}
	for _, pair := range pairs {
		f.exchange(pair[0], pair[1])
		f.must("close", pair[0].Close())
	}
}

func backPressure(f *fixture) {
	x, y := f.connect(f.a, f.b, transport.Log)
	flood := f.stall(x)
	f.must("read after a stall", f.await("Read", start(func() error {
		_, err := io.CopyN(io.Discard, y, flood.written.Load()+1<<20)
		return err
	})))
}

func stalledLaneDelaysNoOther(f *fixture) {
	for _, stalled := range lanes {
		var open [][2]transport.Conn
		for _, lane := range lanes {
			x, y := f.connect(f.a, f.b, lane)
			open = append(open, [2]transport.Conn{x, y})
		}
		f.stall(open[stalled][0])
		f.stall(open[stalled][1])
		for _, lane := range lanes {
			if lane != stalled {
				f.exchange(open[lane][0], open[lane][1])
			}
			f.exchange(f.connect(f.a, f.b, lane))
		}
	}
}

func closeDeliversWhatWasWritten(f *fixture) {
	for _, diallerCloses := range []bool{true, false} {
		x, y := f.connect(f.a, f.b, transport.Log)
		if !diallerCloses {
			x, y = y, x
		}
		// Input that x never reads must not make it discard its output.
		start(func() error {
			_, err := y.Write([]byte("unread"))
			return err
		})
		flood := f.stall(x)
		f.must("close", f.await("Close", start(x.Close)))
		f.awaitFailure("Write during Close", flood.result)
		f.must("read to the end", f.await("Read", start(func() error {
			n, err := io.Copy(io.Discard, y)
			if written := flood.written.Load(); err == nil && n < written {
				return fmt.Errorf("got %d of %d bytes", n, written)
			}
			return err
		})))
	}
}

func closeUnblocks(f *fixture) {
	x, _ := f.connect(f.a, f.b, transport.Control)
	reading := startRead(x)
	flood := f.stall(x)
	f.must("close", f.await("Close", start(x.Close)))
	f.awaitFailure("Read during Close", reading)
	f.awaitFailure("Write during Close", flood.result)
	f.awaitFailure("Read after Close", startRead(x))
	if _, err := x.Write([]byte{1}); err == nil {
		f.Error("Write after Close returned no error")
	}
	_ = f.await("a second Close", start(x.Close))
}

func writeToAClosedPeerFails(f *fixture) {
	x, y := f.connect(f.a, f.b, transport.Bulk)
	flood := f.stall(x)
	f.must("close", y.Close())
	f.awaitFailure("Write to a closed peer", flood.result)
}

func cancellation(f *fixture) {
	ctx, cancel := context.WithCancel(f.ctx)
	accepting := startAccept(ctx, f.a)
	cancel()
	if err := f.await("Accept", accepting); !errors.Is(err, context.Canceled) {
		f.Errorf("a cancelled Accept returned %v", err)
	}
	if err := f.await("Dial", startDial(ctx, f.a, f.b.Addr())); !errors.Is(err, context.Canceled) {
		f.Errorf("a cancelled Dial returned %v", err)
	}
	gone := f.listen("")
	f.must("close", gone.Close())
	ctx, cancel = context.WithTimeout(f.ctx, 50*time.Millisecond)
	defer cancel()
	f.awaitFailure("Dial to nobody", startDial(ctx, f.a, gone.Addr()))
	f.exchange(f.connect(f.a, f.b, transport.Control))
}

func peerRestart(f *fixture) {
	for _, lane := range lanes {
		x, y := f.connect(f.a, f.b, lane)
		f.exchange(x, y)
		f.must("close", f.b.Close())
		f.b = f.listen(f.b.Addr())
		f.exchange(f.connect(f.a, f.b, lane))
		f.exchange(f.connect(f.b, f.a, lane))
		f.awaitFailure("Read from the peer's former life", startRead(x))
	}
}

func transportClose(f *fixture) {
	dialled, _ := f.connect(f.a, f.b, transport.Log)
	_, accepted := f.connect(f.b, f.a, transport.Bulk)
	accepting := startAccept(f.ctx, f.a)
	blocked := []<-chan error{startRead(dialled), startRead(accepted), f.stall(dialled).result}
	f.must("close", f.await("Close", start(f.a.Close)))
	for _, result := range blocked {
		f.awaitFailure("a call on a connection of a closed transport", result)
	}
	for what, result := range map[string]<-chan error{
		"Accept during Close": accepting,
		"Accept after Close":  startAccept(f.ctx, f.a),
		"Dial after Close":    startDial(f.ctx, f.a, f.b.Addr()),
	} {
		if err := f.await(what, result); !errors.Is(err, transport.ErrClosed) {
			f.Errorf("%s returned %v, want ErrClosed", what, err)
		}
	}
}

func startAccept(ctx context.Context, t transport.Transport) <-chan error {
	return start(func() error {
		_, err := t.Accept(ctx)
		return err
	})
}

func startDial(ctx context.Context, t transport.Transport, addr string) <-chan error {
	return start(func() error {
		_, err := t.Dial(ctx, addr, transport.Control)
		return err
	})
}
