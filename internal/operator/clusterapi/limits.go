package clusterapi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"connectrpc.com/connect/v2/connecthttp"

	"github.com/rafthost/raft-host/internal/base/budget"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/shard"
)

const (
	// budgetBytes bounds what the operator's requests hold together. They have a budget
	// of their own, so that an overloaded application can still be operated.
	budgetBytes = 64 << 20
	// callBytes is charged for each call, for its goroutines and buffers.
	callBytes = 64 << 10
)

var errNoMemory = fmt.Errorf("%w: the host's memory for the operator's requests is in use", shard.ErrBusy)

// meteredMux puts each route behind a meter.
type meteredMux struct {
	mux    connecthttp.ServeMux
	budget *budget.Bytes
}

type meterKey struct{}

func (mm meteredMux) Handle(pattern string, next http.Handler) {
	mm.mux.Handle(pattern, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m := &meter{ResponseWriter: w, body: r.Body, budget: mm.budget}
		m.limitWriting(0)
		defer func() {
			m.budget.Add(-m.held)
			m.limitWriting(apiconv.SlowClient) // the server has yet to write the response's end
		}()
		r = r.WithContext(context.WithValue(r.Context(), meterKey{}, m))
		r.Body = m
		next.ServeHTTP(m, r)
	}))
}

// A meter stands in for one request's body and response. It charges the body to the
// budget until the call ends. It also replaces the server's limit on the time to answer,
// which a long call would pass, by a limit on each write.
type meter struct {
	http.ResponseWriter
	body   io.ReadCloser
	budget *budget.Bytes
	held   int
}

// charge takes bytes from the budget until the request of ctx has ended.
func charge(ctx context.Context, bytes int) error {
	m, ok := ctx.Value(meterKey{}).(*meter)
	if !ok {
		return errors.New("the route has no meter")
	}
	return m.take(bytes)
}

// awaitMessage is called before each message of a stream is read, and done afterwards. It gives
// back what the earlier messages were charged, and limits the wait for this one in place of
// the server's limit on the whole request.
func awaitMessage(ctx context.Context) (done func()) {
	m, ok := ctx.Value(meterKey{}).(*meter)
	if !ok {
		return func() {}
	}
	m.budget.Add(callBytes - m.held)
	m.held = callBytes
	// These fail as in limitWriting.
	control := http.NewResponseController(m.ResponseWriter)
	_ = control.SetReadDeadline(time.Now().Add(apiconv.SlowClient))
	return func() { _ = control.SetReadDeadline(time.Time{}) }
}

func (m *meter) take(bytes int) error {
	if bytes > 0 && !m.budget.Take(bytes) {
		return errNoMemory
	}
	m.held += bytes
	return nil
}

func (m *meter) Read(p []byte) (int, error) {
	n, err := m.body.Read(p)
	if err := m.take(2 * n); err != nil { // for the bytes and their decoded copy
		return 0, apiconv.Failure(err)
	}
	return n, err
}

func (m *meter) Close() error { return m.body.Close() }

func (m *meter) Write(p []byte) (int, error) {
	m.limitWriting(apiconv.SlowClient)
	defer m.limitWriting(0)
	return m.ResponseWriter.Write(p)
}

func (m *meter) Flush() {
	m.limitWriting(apiconv.SlowClient)
	defer m.limitWriting(0)
	_ = http.NewResponseController(m.ResponseWriter).Flush() // the next Write fails too
}

// limitWriting sets the time left for writing. Zero is no limit.
func (m *meter) limitWriting(d time.Duration) {
	var deadline time.Time
	if d > 0 {
		deadline = time.Now().Add(d)
	}
	// It fails once the client has gone, or behind a wrapper that hides the connection.
	_ = http.NewResponseController(m.ResponseWriter).SetWriteDeadline(deadline)
}
