package quic

import (
	"encoding/binary"
	"errors"
	"io"
	"math"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
)

// striped returns a bulk stream on loopback that has begun to use stripes.
func striped(t *testing.T) (a *Transport, x *splitConn, y *mergeConn) {
	t.Helper()
	key := identity.GenerateKey()
	a, b := listen(t, "127.0.0.1:0", key), listen(t, "127.0.0.1:0", key)
	dialled, accepted := connect(t, a, b, transport.Bulk)
	x, y = dialled.(*splitConn), accepted.(*mergeConn)
	// A round that begins in an hour does not end, so the width stays.
	w := &x.session.width
	w.width.stripes, w.usedAt, w.began = 4, time.Now().Add(time.Hour), time.Now().Add(time.Hour)
	for y.stripeCount() < 4 {
		pass(t, x, y, 300_001)
	}
	return a, x, y
}

func (c *mergeConn) stripeCount() (n int) {
	c.update(func() { n = c.stripes })
	return n
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("waited in vain for", what)
		}
	}
}

// flood fills the window of a stream that nobody reads, and goes on until a write fails.
func flood(t *testing.T, x *splitConn, y *mergeConn) (written *atomic.Int64, result <-chan error) {
	written, failed := new(atomic.Int64), make(chan error, 1)
	go func() {
		for block := make([]byte, 3*pieceBytes); ; {
			n, err := x.Write(block)
			if written.Add(int64(n)); err != nil {
				failed <- err
				return
			}
		}
	}()
	await(t, "a full window", func() (full bool) {
		y.update(func() { full = len(y.pieces) == windowPieces-int(y.next%creditPieces) })
		return full
	})
	return written, failed
}

func TestStripesKeepOrderAsTheyComeAndGo(t *testing.T) {
	t.Parallel()
	_, x, y := striped(t)
	pass(t, x, y, 10<<20) // more than a window
	pass(t, y, x, 1000)
	x.session.width.width.stripes = 1
	for y.stripeCount() > 1 {
		pass(t, x, y, 50_000)
	}
	pass(t, x, y, 1)
}

func TestStripesAreBoundedAndDeliverAllBeforeTheEnd(t *testing.T) {
	t.Parallel()
	_, x, y := striped(t)
	written, result := flood(t, x, y)
	must(t, x.Close())
	if err := <-result; err == nil {
		t.Error("a write went on after the close")
	}
	if n, err := io.Copy(io.Discard, y); err != nil || n != written.Load() || n > windowPieces*pieceBytes {
		t.Fatalf("read %d of %d bytes: %v", n, written.Load(), err)
	}
}

func TestAWriteOnStripesFailsOnceThePeerCloses(t *testing.T) {
	t.Parallel()
	_, x, y := striped(t)
	_, result := flood(t, x, y)
	must(t, y.Close())
	if err := <-result; errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	await(t, "the stripes to end", func() bool { return y.stripeCount() == 0 })
}

func TestABrokenStripeIsNotTakenForTheEnd(t *testing.T) {
	t.Parallel()
	a, x, y := striped(t)
	a.mu.Lock()
	s := a.dials[route{peer: x.peer, bulk: true, stripe: 2}].session
	a.mu.Unlock()
	must(t, s.quic.CloseWithError(0, "cut"))
	if _, err := io.Copy(io.Discard, y); err == nil {
		t.Fatal("the stream ended cleanly")
	}
}

func TestAMissingPieceIsNotTakenForTheEnd(t *testing.T) {
	t.Parallel()
	_, x, y := striped(t)
	x.next++
	_, err := x.Write([]byte("after the gap"))
	must(t, errors.Join(err, x.Close()))
	if n, err := io.Copy(io.Discard, y); n > 0 || !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Fatalf("the stream gave %d bytes, and ended with %v", n, err)
	}
}

func TestMalformedPiecesEndTheStream(t *testing.T) {
	t.Parallel()
	for want, piece := range map[string]func(next uint32) []byte{
		"outside the window": func(next uint32) []byte {
			return append(binary.BigEndian.AppendUint32(nil, next+windowPieces), 0, 1, 0)
		},
		"repeated":    func(next uint32) []byte { return append(binary.BigEndian.AppendUint32(nil, next-1), 0, 1, 0) },
		"65535 bytes": func(next uint32) []byte { return append(binary.BigEndian.AppendUint32(nil, next), 255, 255) },
	} {
		_, x, y := striped(t)
		x.pieces <- piece(x.next)
		if _, err := y.Read(make([]byte, 1)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAHostOfTheFirstReleaseGetsNoStripes(t *testing.T) {
	t.Parallel()
	key := identity.GenerateKey()
	old, current := listen(t, "127.0.0.1:0", key), listen(t, "127.0.0.1:0", key)
	old.endpoint.TLS = old.endpoint.TLS.Clone()
	old.endpoint.TLS.NextProtos = []string{"raft-host/1"}
	x, y := connect(t, old, current, transport.Bulk)
	_, plainX := x.(*conn)
	if _, plainY := y.(*conn); !plainX || !plainY {
		t.Fatalf("the ends are %T and %T", x, y)
	}
	pass(t, x, y, 100_000)
}

// A path gives the rate, the queue and the loss that so many connections would see.
type path func(stripes int) (bytesPerSecond int, queue time.Duration, lossPercent uint64)

// meanWidth runs the search for some rounds, and averages the last half.
func meanWidth(w *width, rtt time.Duration, p path) (mean float64) {
	const rounds = 600
	for i := range rounds {
		rate, queue, loss := p(w.stripes)
		w.adjust(round{bytes: rate, length: time.Second, waited: time.Second, leastRTT: rtt + queue, sent: 100, lost: loss}, rtt)
		if i >= rounds/2 {
			mean += float64(w.stripes) / (rounds / 2)
		}
	}
	return mean
}

func TestStripesAreKeptOnlyWhereTheyRaiseTheRate(t *testing.T) {
	const rtt, each = 80 * time.Millisecond, 200_000
	lossy := func(n int) (int, time.Duration, uint64) { return n * each, 0, 1 }
	deepBuffer := func(int) (int, time.Duration, uint64) { return each, rtt, 1 }
	smallBuffer := func(n int) (int, time.Duration, uint64) { return each, 0, uint64(min(3*n, 50)) }
	for name, c := range map[string]struct {
		rtt         time.Duration
		paths       []path
		least, most float64
	}{
		"random loss":                 {rtt, []path{lossy}, maxStripes, maxStripes},
		"no loss":                     {rtt, []path{func(n int) (int, time.Duration, uint64) { return n * each, 0, 0 }}, 1, 1},
		"a short path":                {time.Millisecond, []path{lossy}, 1, 1},
		"a full link":                 {rtt, []path{deepBuffer}, 1, 1},
		"a full link with no buffer":  {rtt, []path{smallBuffer}, 1, 1.1},
		"room for eight":              {rtt, []path{func(n int) (int, time.Duration, uint64) { return lossy(min(n, 8)) }}, 8, 17},
		"a link that fills":           {rtt, []path{lossy, deepBuffer}, 1, 1},
		"one that fills, no buffer":   {rtt, []path{lossy, smallBuffer}, 1, 3.2},
		"a link that is full no more": {rtt, []path{smallBuffer, lossy}, maxStripes, maxStripes},
	} {
		w, mean := &width{stripes: 1}, 0.0
		for _, p := range c.paths {
			mean = math.Round(100*meanWidth(w, c.rtt, p)) / 100
		}
		if mean < c.least || mean > c.most {
			t.Errorf("%s: %v stripes on average, want %v to %v", name, mean, c.least, c.most)
		}
	}
}
