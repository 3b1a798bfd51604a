package api

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/rafthost/raft-host/internal/base/budget"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

const (
	// budgetBytes bounds the requests and replies that a host holds.
	budgetBytes = 256 << 20
	// callBytes is charged for each call, for its messages and a share of a goroutine.
	callBytes = 4 << 10
	// streamBytes is charged for each HTTP request, for its goroutine and buffers.
	streamBytes = 16 << 10
	// SlowClient is how long a client may take to send or to receive a message.
	SlowClient = 30 * time.Second
	// maxParts bounds the messages nested in a request, each of which costs some
	// fifty times more once decoded than it can on the wire.
	maxParts = 2 * ops.MaxOps
)

var (
	errOverBudget = fmt.Errorf("%w: the host's memory for requests is in use", shard.ErrBusy)
	errUnmetered  = errors.New("the route has no meter")
)

// meteredMux puts each route behind a meter.
type meteredMux struct {
	mux    *http.ServeMux
	budget *budget.Bytes
}

type meterKey struct{}

func (mm meteredMux) Handle(pattern string, next http.Handler) {
	mm.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		if control.SetReadDeadline(time.Time{}) != nil || control.SetWriteDeadline(time.Time{}) != nil {
			return // the client has gone
		}
		m := &meter{ResponseWriter: w, body: r.Body, budget: mm.budget}
		defer m.end()
		m.reading, m.writing = time.AfterFunc(SlowClient, m.stopReading), time.AfterFunc(SlowClient, m.stopWriting)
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
	body             io.ReadCloser
	budget           *budget.Bytes
	held, charged    int // for the message being read, and until the request ends
	reading, writing *time.Timer

	mu    sync.Mutex
	ended bool // the ResponseWriter may no longer be touched
}

func (m *meter) Read(p []byte) (int, error) {
	n, err := m.body.Read(p)
	if !m.budget.Take(n) {
		return 0, failure(errOverBudget)
	}
	if m.held == 0 && n > 0 {
		m.reading.Reset(SlowClient)
	}
	if m.held += n; err != nil {
		m.reading.Stop()
	}
	return n, err
}

// charge takes bytes from the budget until the request of ctx has ended.
func charge(ctx context.Context, bytes int) error {
	m, ok := ctx.Value(meterKey{}).(*meter)
	if !ok {
		return errUnmetered
	}
	if bytes > 0 && !m.budget.Take(bytes) {
		return errOverBudget
	}
	m.charged += bytes
	return nil
}

func (m *meter) Close() error { return m.body.Close() }

// rest releases what was read, and lets the client be silent until it starts
// its next message.
func (m *meter) rest() {
	m.reading.Stop()
	m.budget.Add(-m.held)
	m.held = 0
}

func (m *meter) Write(p []byte) (int, error) {
	m.writing.Reset(SlowClient)
	defer m.writing.Stop()
	return m.ResponseWriter.Write(p)
}

func (m *meter) Flush() {
	m.writing.Reset(SlowClient)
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
	m.budget.Add(-m.charged)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.ended = true
	// The server has yet to write the response's end, and to skip any body.
	control, deadline := http.NewResponseController(m.ResponseWriter), time.Now().Add(SlowClient)
	_, _ = control.SetReadDeadline(deadline), control.SetWriteDeadline(deadline) // they fail once the client has gone
}

// A boundedCodec counts a request's parts before it decodes them, and refuses
// unknown fields.
type boundedCodec struct{ connect.Codec }

var buffers = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func (c boundedCodec) UnmarshalRead(ctx context.Context, src io.Reader, msg any) error {
	buf, _ := buffers.Get().(*bytes.Buffer)
	defer func() {
		if buf.Reset(); buf.Cap() <= 2<<20 {
			buffers.Put(buf)
		}
	}()
	if _, err := buf.ReadFrom(src); err != nil {
		return err
	}
	// A part takes at least two bytes.
	if m, ok := msg.(proto.Message); ok && buf.Len() > 2*maxParts {
		var parts int
		if c.Name() == connect.CodecNameJSON {
			parts = bytes.Count(buf.Bytes(), []byte("{"))
		} else {
			parts = countParts(buf.Bytes(), m.ProtoReflect().Descriptor())
		}
		if parts > maxParts {
			return fmt.Errorf("the request has %d parts, and the limit is %d", parts, maxParts)
		}
	}
	err := c.Codec.UnmarshalRead(ctx, buf, msg)
	if m, ok := msg.(proto.Message); ok && err == nil {
		return failure(checkRequest(m))
	}
	return err
}

// countParts counts nested messages and strings. It leaves malformed input to
// the decoder. No request type contains itself, which bounds the recursion.
func countParts(data []byte, message protoreflect.MessageDescriptor) (parts int) {
	for len(data) > 0 {
		number, kind, size := protowire.ConsumeField(data)
		if size < 0 {
			break
		}
		if field := message.Fields().ByNumber(number); field != nil && kind == protowire.BytesType {
			switch field.Kind() {
			case protoreflect.MessageKind:
				_, _, tagSize := protowire.ConsumeTag(data)
				nested, _ := protowire.ConsumeBytes(data[tagSize:])
				parts += 1 + countParts(nested, field.Message())
			case protoreflect.StringKind:
				parts++
			}
		}
		data = data[size:]
	}
	return parts
}
