package api

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/daemon/admission"
)

const (
	// callBytes is charged for each call, for its messages and a share of a goroutine.
	callBytes = 4 << 10
	// streamBytes is charged for each HTTP request, for its goroutine and buffers.
	streamBytes = 16 << 10
	// A message over largeMessageBytes is charged ahead of its arrival: for its length,
	// or if that is unknown for streamedMessageBytes.
	largeMessageBytes, streamedMessageBytes = 64 << 10, 128 << 10
)

var errUnmetered = errors.New("the route has no meter")

type clientKey struct{}

// WithClient returns the context of a new connection, whose calls count as one client's.
func WithClient(ctx context.Context, control *admission.Control) context.Context {
	return context.WithValue(ctx, clientKey{}, control.NewClient())
}

// clientOf returns the client of a call that has passed the admit interceptor.
func clientOf(ctx context.Context) *admission.Client {
	client, _ := ctx.Value(clientKey{}).(*admission.Client)
	return client
}

// meteredMux puts each route behind a meter.
type meteredMux struct{ mux *http.ServeMux }

type meterKey struct{}

func (mm meteredMux) Handle(pattern string, next http.Handler) {
	mm.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		if control.SetReadDeadline(time.Time{}) != nil || control.SetWriteDeadline(time.Time{}) != nil {
			return // the client has gone
		}
		m := &meter{ResponseWriter: w, ctx: r.Context(), body: r.Body, client: clientOf(r.Context())}
		m.length = int(min(r.ContentLength, apiconv.MaxRequestBytes))
		media := r.Header.Get("Content-Type")
		m.enveloped = strings.HasPrefix(media, "application/grpc") || strings.HasPrefix(media, "application/connect+")
		defer m.end()
		m.reading, m.writing = time.AfterFunc(apiconv.SlowClient, m.stopReading), time.AfterFunc(apiconv.SlowClient, m.stopWriting)
		m.writing.Stop()
		if r.ContentLength == 0 {
			m.reading.Stop()
		}
		r = r.WithContext(context.WithValue(r.Context(), meterKey{}, m))
		r.Body = m
		next.ServeHTTP(m, r)
	})
}

// A meter stands in for one request's body and response. It charges the bytes
// to the budget as they arrive, and cuts off a client that stalls in the middle
// of a message. The server's own timeouts cannot, since a pipeline lasts.
type meter struct {
	http.ResponseWriter
	body         io.ReadCloser
	ctx          context.Context
	client       *admission.Client
	length, read int // of the message: in all if that is known, and so far
	// envelope is the flags and the length that come before each message, if enveloped.
	envelope         [5]byte
	enveloped        bool
	held, charged    int // for the message being read, and until the request ends
	reading, writing *time.Timer
	// ahead is what awaitMessage has read into the envelope, and aheadErr what followed that.
	ahead    []byte
	aheadErr error

	mu    sync.Mutex
	ended bool // the ResponseWriter may no longer be touched
}

func (m *meter) Read(p []byte) (int, error) {
	n, err := m.readBody(p)
	if m.read == 0 && n > 0 {
		m.reading.Reset(apiconv.SlowClient)
	}
	if m.enveloped && m.read < len(m.envelope) {
		copy(m.envelope[m.read:], p[:n])
		m.length = m.announced()
	}
	if m.read += n; !m.reserve() {
		return 0, apiconv.Failure(admission.ErrNoMemory)
	}
	if err != nil {
		m.reading.Stop()
	}
	return n, err
}

// awaitMessage returns once a stream's next message has begun and has room, or the stream has
// ended. Connect takes a pooled buffer before it reads, which may be of many megabytes, so
// a stream must not do its waiting there.
func (m *meter) awaitMessage() error {
	n, err := m.body.Read(m.envelope[:])
	if m.ahead, m.aheadErr = m.envelope[:n], err; n < len(m.envelope) {
		return nil
	}
	if length := m.announced(); length > largeMessageBytes {
		if !m.client.Await(m.ctx, 2*length) {
			return apiconv.Failure(admission.ErrNoMemory)
		}
		m.held += 2 * length
	}
	return nil
}

func (m *meter) readBody(p []byte) (int, error) {
	switch {
	case len(m.ahead) > 0:
		n := copy(p, m.ahead)
		m.ahead = m.ahead[n:]
		return n, nil
	case m.aheadErr != nil:
		return 0, m.aheadErr
	}
	return m.body.Read(p)
}

// announced returns the length of the message that the envelope begins.
func (m *meter) announced() int {
	return int(min(binary.BigEndian.Uint32(m.envelope[1:]), apiconv.MaxRequestBytes)) + len(m.envelope)
}

// reserve charges for what has been read of a message, and for its decoded copy. A large
// one waits for room for all of it, if its length is known, because many messages that
// were each read in part could otherwise all be refused.
func (m *meter) reserve() bool {
	more := 2*m.read - m.held
	switch {
	case more <= 0:
		return true
	case m.read > largeMessageBytes && m.held <= 2*largeMessageBytes:
		more = max(more, 2*max(m.length, streamedMessageBytes)-m.held)
		if !m.client.Await(m.ctx, more) {
			return false
		}
	case !m.client.Take(more):
		return false
	}
	m.held += more
	return true
}

// charge takes bytes from the budget until the request of ctx has ended.
func charge(ctx context.Context, bytes int) error {
	m, ok := ctx.Value(meterKey{}).(*meter)
	if !ok {
		return errUnmetered
	}
	if bytes > 0 && !m.client.Take(bytes) {
		return admission.ErrNoMemory
	}
	m.charged += bytes
	return nil
}

func (m *meter) Close() error { return m.body.Close() }

// rest releases what was read, and lets the client be silent until it starts
// its next message.
func (m *meter) rest() {
	m.reading.Stop()
	m.client.Give(m.held)
	m.held, m.read = 0, 0
}

func (m *meter) Write(p []byte) (int, error) {
	m.writing.Reset(apiconv.SlowClient)
	defer m.writing.Stop()
	return m.ResponseWriter.Write(p)
}

func (m *meter) Flush() {
	m.writing.Reset(apiconv.SlowClient)
	defer m.writing.Stop()
	_ = http.NewResponseController(m.ResponseWriter).Flush() // the next Write fails too
}

func (m *meter) stopReading() { m.expire((*http.ResponseController).SetReadDeadline) }
func (m *meter) stopWriting() { m.expire((*http.ResponseController).SetWriteDeadline) }

func (m *meter) expire(setDeadline func(*http.ResponseController, time.Time) error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.ended {
		_ = setDeadline(http.NewResponseController(m.ResponseWriter), time.Unix(1, 0)) // it fails once the client has gone
	}
}

func (m *meter) end() {
	m.rest()
	m.client.Give(m.charged)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.ended = true
	// The server has yet to write the response's end, and to skip any body.
	control, deadline := http.NewResponseController(m.ResponseWriter), time.Now().Add(apiconv.SlowClient)
	_, _ = control.SetReadDeadline(deadline), control.SetWriteDeadline(deadline) // they fail once the client has gone
}

// chargeDecoding takes bytes from the budget for as long as the message being read is held.
func chargeDecoding(ctx context.Context, bytes int) error {
	m, ok := ctx.Value(meterKey{}).(*meter)
	if !ok {
		return errUnmetered
	}
	if !m.client.Take(bytes) {
		return admission.ErrNoMemory
	}
	m.held += bytes
	return nil
}
