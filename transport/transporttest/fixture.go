package transporttest

import (
	"bytes"
	"context"
	"io"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rafthost/raft-host/transport"
)

const (
	// patience is for what should happen at once. It is shorter than the
	// usual idle timeouts, so a transport cannot pass by waiting for those.
	patience = 10 * time.Second
	// maxBufferBytes is how much a connection may take while nobody reads it.
	maxBufferBytes = 64 << 20
	blockBytes     = 32 << 10
)

// A fixture is two transports and the means to make more.
type fixture struct {
	*testing.T
	ctx  context.Context
	open func(addr string) (transport.Transport, error)
	a, b transport.Transport
}

func (f *fixture) listen(addr string) transport.Transport {
	f.Helper()
	t, err := f.open(addr)
	f.must("listen", err)
	f.Cleanup(func() { _ = t.Close() })
	return t
}

func (f *fixture) must(what string, err error) {
	f.Helper()
	if err != nil {
		f.Fatalf("%s: %v", what, err)
	}
}

// connect ends the dial's context before returning, since a connection must outlive it.
func (f *fixture) connect(from, to transport.Transport, lane transport.Lane) (dialled, accepted transport.Conn) {
	f.Helper()
	ctx, cancel := context.WithTimeout(f.ctx, patience)
	defer cancel()
	accepting := start(func() (err error) {
		accepted, err = to.Accept(ctx)
		return err
	})
	dialled, err := from.Dial(ctx, to.Addr(), lane)
	f.must("dial", err)
	f.must("accept before the dialler has written", f.await("Accept", accepting))
	if dialled.Lane() != lane || accepted.Lane() != lane {
		f.Fatalf("dialled %v, and the ends say %v and %v", lane, dialled.Lane(), accepted.Lane())
	}
	return dialled, accepted
}

func start(call func() error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return result
}

func startRead(c transport.Conn) <-chan error {
	return start(func() error {
		_, err := c.Read(make([]byte, 1))
		return err
	})
}

func (f *fixture) await(what string, result <-chan error) error {
	f.Helper()
	select {
	case err := <-result:
		return err
	case <-time.After(patience):
		f.Fatalf("%s is still blocked after %v", what, patience)
		return nil
	}
}

func (f *fixture) awaitFailure(what string, result <-chan error) {
	f.Helper()
	if f.await(what, result) == nil {
		f.Fatalf("%s returned no error", what)
	}
}

// exchange passes a few bytes each way.
func (f *fixture) exchange(x, y transport.Conn) {
	f.Helper()
	for _, ends := range [][2]transport.Conn{{x, y}, {y, x}} {
		sent, got := []byte("ping"), make([]byte, 4)
		writing := start(func() error {
			_, err := ends[0].Write(sent)
			return err
		})
		f.must("read", f.await("Read", start(func() error {
			_, err := io.ReadFull(ends[1], got)
			return err
		})))
		f.must("write", f.await("Write", writing))
		if !bytes.Equal(got, sent) {
			f.Fatalf("sent %q, got %q", sent, got)
		}
	}
}

// A flood writes to a connection until a write fails.
type flood struct {
	written atomic.Int64 // by writes that have returned
	result  <-chan error
}

// stall floods c, and returns once its writes have stopped returning. Being
// blocked has no event to wait for, but returning too early only makes a check
// easier to pass, never flaky.
func (f *fixture) stall(c transport.Conn) *flood {
	f.Helper()
	fl := &flood{}
	fl.result = start(func() error {
		for block := make([]byte, blockBytes); ; fl.written.Add(blockBytes) {
			if _, err := c.Write(block); err != nil {
				return err
			}
		}
	})
	for before := int64(-1); before != fl.written.Load(); {
		if before = fl.written.Load(); before > maxBufferBytes {
			f.Fatalf("a connection that nobody reads took %d bytes", before)
		}
		select {
		case err := <-fl.result:
			f.Fatalf("Write failed instead of blocking: %v", err)
		case <-time.After(50 * time.Millisecond):
		}
	}
	return fl
}
