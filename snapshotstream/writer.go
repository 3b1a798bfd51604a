package snapshotstream

import (
	"crypto/sha256"
	"hash"

	"github.com/klauspost/compress/s2"
)

// A Writer is the sending end of a transfer. Abort and Progress may be called
// from any goroutine; Write and Close from one at a time.
type Writer struct {
	out     *outgoing
	pending []byte // the chunk being filled
	scratch []byte // for compression; nil without it
	digest  hash.Hash
	closed  bool
}

// Progress tells how far a transfer has come.
type Progress struct {
	// WrittenBytes counts what Write has queued, in whole chunks.
	WrittenBytes int64
	// ReadBytes counts what is known to have reached the receiver's handler.
	ReadBytes int64
	// SentBytes counts chunks as they went on the wire: compressed, framed,
	// and again each time that they were repeated.
	SentBytes int64
	// Resumes counts the connections after the first.
	Resumes int
}

func newWriter(out *outgoing) *Writer {
	w := &Writer{out: out, digest: sha256.New()}
	if out.sender.config.Compress {
		w.scratch = make([]byte, s2.MaxEncodedLen(chunkBytes))
	}
	return w
}

// Write sends p. It blocks while the rate limit or the receiver holds it back.
func (w *Writer) Write(p []byte) (int, error) {
	if w.closed {
		return 0, ErrClosed
	}
	if w.out.ctx.Err() != nil {
		return 0, w.out.wait()
	}
	written := 0
	for written < len(p) {
		// A full chunk waits for more data, so that the snapshot's final byte
		// always travels with the digest.
		if len(w.pending) == chunkBytes {
			if err := w.flush(false); err != nil {
				return written, err
			}
		}
		n := min(len(p)-written, chunkBytes-len(w.pending))
		w.pending = append(w.pending, p[written:written+n]...)
		written += n
	}
	return written, nil
}

func (w *Writer) flush(last bool) error {
	w.digest.Write(w.pending)
	c := chunk{data: w.pending}
	if last {
		c.digest = w.digest.Sum(nil)
	}
	w.pending = w.pending[:0]
	return w.out.queue(c, w.scratch)
}

// Close ends the snapshot and waits for the verdict. It returns nil only if
// the receiver's handler returned nil. After [ErrTimeout] or a cancellation
// the handler may have succeeded all the same.
//
// Close declares the snapshot complete. If producing it failed, call Abort.
func (w *Writer) Close() error {
	if !w.closed {
		w.closed = true
		if err := w.flush(true); err != nil {
			return err
		}
	}
	return w.out.wait()
}

// Abort gives the transfer up, and returns once its resources are free. The
// handler's reader fails with [ErrAborted]. Once the transfer has ended Abort
// does nothing, so it can be deferred.
func (w *Writer) Abort() {
	w.out.cancel(ErrAborted)
	<-w.out.done
}

// Progress returns the transfer's counters.
func (w *Writer) Progress() Progress {
	w.out.mu.Lock()
	defer w.out.mu.Unlock()
	p := w.out.progress
	p.ReadBytes = min(int64(w.out.acked)*chunkBytes, p.WrittenBytes)
	return p
}
