package snapshotstream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// maxWaiting bounds the transfers that wait for a turn. More are rejected.
const maxWaiting = 256

// A Receiver takes transfers under shared limits. It is safe for concurrent use.
type Receiver struct {
	config  Config
	limiter *rate.Limiter
	slots   chan struct{}
	ctx     context.Context
	cancel  context.CancelCauseFunc
	tasks   sync.WaitGroup

	mu        sync.Mutex // taken before any transfer's
	transfers map[transferKey]*incoming
	live      int // transfers without a result
}

type transferKey struct {
	peer string
	id   [idBytes]byte
}

// NewReceiver returns a receiver with the given limits.
func NewReceiver(config Config) *Receiver {
	config = config.withDefaults()
	r := &Receiver{
		config: config, limiter: config.limiter(),
		slots:     make(chan struct{}, config.Concurrency),
		transfers: map[transferKey]*incoming{},
	}
	r.ctx, r.cancel = context.WithCancelCause(context.Background())
	return r
}

// Serve takes one connection that a [Sender] dialled, and closes it before
// returning. peer names the authenticated sender: only the same peer can
// resume a transfer. Closing conn must unblock its Read and Write.
//
// If the connection opens a transfer, handler runs once, on a goroutine of its
// own, and may outlive this call. If it resumes one, handler is not used.
// The handler's reader gives the snapshot's last byte, and io.EOF, only after
// the digest of the whole has matched. So the handler must stage what it reads,
// and install it only at the end. Returning nil with bytes unread is an error.
//
// Serve returns the transfer's result, or else why the connection ended before
// there was one, in which case the transfer may still resume and succeed.
func (r *Receiver) Serve(conn io.ReadWriteCloser, peer string, handler func(header []byte, r io.Reader) error) error {
	l := newLink(conn)
	defer l.close()
	l.dropSoonAfter(r.ctx)
	m, err := l.receive()
	if err != nil {
		return err
	}
	in, first, err := r.attach(l, peer, m, handler)
	if err != nil {
		defer time.AfterFunc(farewellLimit, func() { l.drop(err) }).Stop()
		l.tasks.Go(func() { l.send(encodeEnd(err)) })
		_, _ = l.receive() // hanging up before the sender answers could lose the reason
		return err
	}
	defer r.detach(in, l)
	return in.serve(l, first)
}

// attach makes l the connection of the transfer that the greeting names, and
// returns the number of the first chunk to ask for.
func (r *Receiver) attach(l *link, peer string, greeting message, handler func([]byte, io.Reader) error) (*incoming, uint64, error) {
	if greeting.kind != kindOpen && greeting.kind != kindResume {
		return nil, 0, greeting.unexpected()
	}
	if greeting.number != version {
		return nil, 0, fmt.Errorf("snapshot stream version %d is not supported, only %d", greeting.number, version)
	}
	key := transferKey{peer, [idBytes]byte(greeting.payload)}
	r.mu.Lock()
	defer r.mu.Unlock()
	in := r.transfers[key]
	switch {
	case r.ctx.Err() != nil:
		return nil, 0, ErrClosed
	case greeting.kind == kindResume && in == nil:
		return nil, 0, errors.New("no such transfer to resume: it timed out, or the receiver restarted")
	case greeting.kind == kindResume:
	case in != nil:
		return nil, 0, greeting.unexpected()
	case r.live >= r.config.Concurrency+maxWaiting:
		return nil, 0, fmt.Errorf("%d transfers are already waiting", maxWaiting)
	default:
		in = newIncoming(r, key)
		r.transfers[key] = in
		r.live++
		header := slices.Clone(greeting.payload[idBytes:])
		r.tasks.Go(func() {
			result := in.run(header, handler)
			r.mu.Lock()
			r.live--
			r.mu.Unlock()
			in.finish(result)
		})
	}
	if in.expiry != nil {
		in.expiry.Stop()
		in.expiry = nil
	}
	return in, in.adopt(l), nil
}

// detach keeps a transfer, or just its result, for a sender that may come back.
func (r *Receiver) detach(in *incoming, l *link) {
	r.mu.Lock()
	defer r.mu.Unlock()
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.link != l {
		return
	}
	in.link = nil
	if in.senderLeft || r.ctx.Err() != nil {
		delete(r.transfers, in.key)
		return
	}
	var expiry *time.Timer
	expiry = time.AfterFunc(r.config.ResumeTimeout, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if in.expiry == expiry {
			delete(r.transfers, in.key)
			in.cancel(fmt.Errorf("%w: the sender did not resume within %v", ErrTimeout, r.config.ResumeTimeout))
		}
	})
	in.expiry = expiry
}

// Close ends every transfer with [ErrClosed], and waits for the handlers to return.
func (r *Receiver) Close() error {
	r.mu.Lock()
	r.cancel(ErrClosed)
	for _, in := range r.transfers {
		if in.expiry != nil {
			in.expiry.Stop()
		}
	}
	clear(r.transfers)
	r.mu.Unlock()
	r.tasks.Wait()
	return nil
}
