// Package logqueue keeps the reader of a log from holding up those who write it.
package logqueue

import (
	"bytes"
	"io"
	"sync"
	"time"
)

const (
	// maxBytes bounds the lines that wait for the reader.
	maxBytes = 4 << 20
	// closeTimeout is how long Close waits for the reader.
	closeTimeout = time.Second
)

// A Writer passes lines on from a goroutine of its own. Its Write never waits for
// the destination and never fails: a line that finds the queue full, or that the
// destination refuses, is dropped and counted.
type Writer struct {
	out  io.Writer
	done chan struct{}

	mu      sync.Mutex
	changed sync.Cond
	lines   [][]byte
	bytes   int
	dropped int
	report  func(dropped int)
	closed  bool
}

// New returns a Writer to out, which must be closed.
func New(out io.Writer) *Writer {
	w := &Writer{out: out, done: make(chan struct{}), report: func(int) {}}
	w.changed.L = &w.mu
	go w.run()
	return w
}

// OnDrop sets the function that hears how many lines were dropped, once the
// destination takes lines again. It may write to w.
func (w *Writer) OnDrop(report func(dropped int)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.report = report
}

// Write queues one line.
func (w *Writer) Write(line []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.bytes+len(line) > maxBytes {
		w.dropped++
		return len(line), nil
	}
	w.lines, w.bytes = append(w.lines, bytes.Clone(line)), w.bytes+len(line)
	w.changed.Signal()
	return len(line), nil
}

func (w *Writer) run() {
	defer close(w.done)
	for line, ok := w.next(); ok; line, ok = w.next() {
		_, err := w.out.Write(line)
		w.mu.Lock()
		w.bytes -= len(line)
		report, dropped := w.report, 0
		if err != nil {
			w.dropped++
		} else if w.bytes < maxBytes/2 { // the report itself will find room
			dropped, w.dropped = w.dropped, 0
		}
		w.mu.Unlock()
		if dropped > 0 {
			report(dropped)
		}
	}
}

// next waits for a line, and reports false once the Writer is closed and empty.
func (w *Writer) next() (line []byte, ok bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for len(w.lines) == 0 {
		if w.closed {
			return nil, false
		}
		w.changed.Wait()
	}
	line, w.lines[0] = w.lines[0], nil
	w.lines = w.lines[1:]
	return line, true
}

// Close waits until the queued lines are written, but for a second at most.
func (w *Writer) Close() {
	w.mu.Lock()
	w.closed = true
	w.changed.Signal()
	w.mu.Unlock()
	select {
	case <-w.done:
	case <-time.After(closeTimeout):
	}
}
