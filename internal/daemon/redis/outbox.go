package redis

import (
	"net"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/budget"
)

const (
	// maxUnsentBytes is how far a connection's replies may run ahead of its client.
	maxUnsentBytes = 64 << 20
	// chunkBytes is the most that is written at once, and the largest buffer kept.
	chunkBytes = 64 << 10
)

// An outbox sends replies from a goroutine of its own. Many clients write a whole
// pipeline before they read, so a connection that stopped reading while it wrote
// would deadlock with them.
type outbox struct {
	socket net.Conn
	budget *budget.Bytes

	mu          sync.Mutex
	changed     sync.Cond
	queue       [][]byte
	unsent      int
	spare       []byte
	closed, cut bool
	err         error
}

func newOutbox(socket net.Conn, b *budget.Bytes) *outbox {
	o := &outbox{socket: socket, budget: b}
	o.changed.L = &o.mu
	return o
}

// put takes a buffer to send, waits for room for more, and returns an empty one.
func (o *outbox) put(buf []byte) (empty []byte, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queue, o.unsent = append(o.queue, buf), o.unsent+cap(buf)
	o.budget.Add(cap(buf))
	o.changed.Broadcast()
	for o.unsent > maxUnsentBytes || o.unsent > chunkBytes && o.budget.Exceeded() {
		o.changed.Wait()
	}
	empty, o.spare = o.spare, nil
	return empty, o.err
}

// offer is put for a message that no command asked for. It does not wait, and reports false if
// the client is too far behind.
func (o *outbox) offer(buf []byte, maxUnsent int) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.cut || o.unsent > maxUnsent || o.unsent > chunkBytes && o.budget.Exceeded() {
		return false
	}
	o.queue, o.unsent = append(o.queue, buf), o.unsent+cap(buf)
	o.budget.Add(cap(buf))
	o.changed.Broadcast()
	return true
}

// cutOff refuses later offers, and closes the connection once its last words have had time to leave.
func (o *outbox) cutOff() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.cut {
		o.cut = true
		time.AfterFunc(linger, func() { _ = o.socket.Close() })
	}
}

// close makes run return once all is sent.
func (o *outbox) close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.closed = true
	o.changed.Broadcast()
}

func (o *outbox) run() {
	var batch [][]byte
	var err error
	for {
		if batch = o.take(batch); len(batch) == 0 {
			return
		}
		for i, buf := range batch {
			if err == nil {
				err = o.write(buf)
			}
			batch[i] = nil
			o.release(buf, err)
		}
	}
}

func (o *outbox) take(old [][]byte) (batch [][]byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.queue) == 0 && !o.closed {
		o.changed.Wait()
	}
	batch, o.queue = o.queue, old[:0]
	return batch
}

func (o *outbox) release(buf []byte, err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.budget.Add(-cap(buf))
	if o.unsent, o.err = o.unsent-cap(buf), err; cap(buf) <= chunkBytes {
		o.spare = buf[:0]
	}
	o.changed.Broadcast()
}

func (o *outbox) write(buf []byte) error {
	for chunk := range slices.Chunk(buf, chunkBytes) {
		_ = o.socket.SetWriteDeadline(time.Now().Add(slowClient)) // if it fails, so does Write
		if _, err := o.socket.Write(chunk); err != nil {
			_ = o.socket.Close() // to end the reading too
			return err
		}
	}
	return nil
}
