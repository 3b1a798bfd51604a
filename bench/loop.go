package main

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rafthost/raft-host/transport"
)

// noProtocol is the work that no replicated log can avoid: it batches the writes,
// sends them to two other hosts over raft-host's transport, syncs them on three
// files, and acknowledges a write once two have it. It knows nothing of groups.
var noProtocol = contender{"no protocol", func(ctx context.Context, e *env, dir string, _ int) (system, error) {
	p, err := newPlan(e, dir, hostCount)
	if err != nil {
		return nil, err
	}
	l := new(loop)
	l.queued.L, l.advanced.L = &l.mu, &l.mu
	if err := l.start(ctx, p); err != nil {
		return nil, errors.Join(err, l.close())
	}
	return l, nil
}}

type loop struct {
	mu               sync.Mutex
	queued, advanced sync.Cond
	// queues holds what each host has yet to be given.
	queues [hostCount][]byte
	// Writes are numbered from 1.
	submitted, committed uint64
	synced               [hostCount]uint64
	err                  error

	wg         sync.WaitGroup
	files      []*ringFile
	transports []transport.Transport
}

// A batch starts with its own length and the number of its last write.
const batchHeader = 16

func (l *loop) start(ctx context.Context, p plan) error {
	for i := range hostCount {
		f, err := newRingFile(p.hostDir(i))
		if err != nil {
			return err
		}
		l.files = append(l.files, f)
		t, err := p.listen(i)
		if err != nil {
			return err
		}
		l.transports = append(l.transports, t)
	}
	l.repeat(l.drain(0, func(batch []byte) error {
		if err := l.files[0].store(batch); err != nil {
			return err
		}
		l.advance(0, binary.BigEndian.Uint64(batch[8:]))
		return nil
	}))
	for i := 1; i < hostCount; i++ {
		l.wg.Go(func() { l.fail(follow(ctx, l.transports[i], l.files[i])) })
		conn, err := l.transports[0].Dial(ctx, p.Addrs[i], transport.Log)
		if err != nil {
			return err
		}
		l.repeat(l.drain(i, func(batch []byte) error {
			_, err := conn.Write(batch)
			return err
		}))
		ack := make([]byte, 8)
		l.repeat(func() error {
			if _, err := io.ReadFull(conn, ack); err != nil {
				return err
			}
			l.advance(i, binary.BigEndian.Uint64(ack))
			return nil
		})
	}
	return nil
}

func (l *loop) repeat(step func() error) {
	l.wg.Go(func() {
		for {
			if err := step(); err != nil {
				l.fail(err)
				return
			}
		}
	})
}

func (l *loop) fail(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err == nil {
		l.err = err
	}
	l.queued.Broadcast()
	l.advanced.Broadcast()
}

// drain returns a step that hands all of a host's queue to sink.
func (l *loop) drain(i int, sink func(batch []byte) error) func() error {
	batch := make([]byte, batchHeader)
	l.queues[i] = make([]byte, batchHeader)
	return func() error {
		l.mu.Lock()
		for len(l.queues[i]) == batchHeader && l.err == nil {
			l.queued.Wait()
		}
		batch, l.queues[i] = l.queues[i], batch[:batchHeader]
		last, err := l.submitted, l.err
		l.mu.Unlock()
		if err != nil {
			return err
		}
		binary.BigEndian.PutUint64(batch, uint64(len(batch)))
		binary.BigEndian.PutUint64(batch[8:], last)
		return sink(batch)
	}
}

func (l *loop) advance(i int, last uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.synced[i] = last
	sorted := l.synced
	if slices.Sort(sorted[:]); sorted[1] > l.committed {
		l.committed = sorted[1]
		l.advanced.Broadcast()
	}
}

// follow stores and acknowledges batches. Those that arrive during a sync share the next.
func follow(ctx context.Context, t transport.Transport, f *ringFile) error {
	conn, err := t.Accept(ctx)
	if err != nil {
		return err
	}
	const depth = 256
	full, free := make(chan []byte, depth), make(chan []byte, depth+2)
	go func() {
		defer close(full)
		for {
			var b []byte
			select {
			case b = <-free:
			default:
				b = make([]byte, batchHeader)
			}
			if _, err := io.ReadFull(conn, b[:batchHeader]); err != nil {
				return
			}
			size := int(binary.BigEndian.Uint64(b))
			b = slices.Grow(b[:batchHeader], size)[:size]
			if _, err := io.ReadFull(conn, b[batchHeader:]); err != nil {
				return
			}
			full <- b
		}
	}()
	var all []byte
	for b := range full {
		all = append(all[:0], b...)
		for range len(full) {
			free <- b
			b = <-full
			all = append(all, b...)
		}
		if err := f.store(all); err != nil {
			return err
		}
		if _, err := conn.Write(b[8:batchHeader]); err != nil {
			return err
		}
		free <- b
	}
	return io.ErrUnexpectedEOF
}

func (l *loop) applied() []uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.synced[:])
}

func (l *loop) close() (err error) {
	l.fail(transport.ErrClosed)
	for _, t := range l.transports {
		err = errors.Join(err, t.Close())
	}
	l.wg.Wait()
	for _, f := range l.files {
		err = errors.Join(err, f.Close())
	}
	return err
}

func (l *loop) client(slots int, _ bool) client { return loopClient{l, make([]uint64, slots)} }

type loopClient struct {
	*loop
	pending []uint64
}

func (c loopClient) submit(slot, _ int, payload []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range c.queues {
		c.queues[i] = append(c.queues[i], payload...)
	}
	c.submitted++
	c.pending[slot] = c.submitted
	c.queued.Broadcast()
	return c.err
}

func (c loopClient) wait(slot int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.committed < c.pending[slot] && c.err == nil {
		c.advanced.Wait()
	}
	return c.err
}

// A ringFile is written over and over, so that a sync never has to record its growth.
type ringFile struct {
	*os.File
	offset int64
}

const ringBytes = 16 << 20

func newRingFile(path string) (*ringFile, error) {
	f, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	r := &ringFile{File: f}
	// Page by page, or the kernel caches it in large units that a small write dirties whole.
	page := make([]byte, os.Getpagesize())
	for n := 0; n < ringBytes && err == nil; n += len(page) {
		_, err = f.Write(page)
	}
	if err := errors.Join(err, f.Sync()); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return r, nil
}

func (f *ringFile) store(b []byte) error {
	if f.offset+int64(len(b)) > ringBytes {
		f.offset = 0
	}
	if _, err := f.WriteAt(b, f.offset); err != nil {
		return err
	}
	f.offset += int64(len(b))
	return unix.Fdatasync(int(f.Fd()))
}
