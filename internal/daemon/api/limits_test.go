package api

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/daemon/admission"
	"github.com/rafthost/raft-host/internal/operator/access"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

const budgetBytes = 256 << 20

// serveAsOneClient serves requests as if they all came on one connection.
func serveAsOneClient(control *admission.Control, handler http.Handler) *httptest.Server {
	server := httptest.NewUnstartedServer(handler)
	server.Config.BaseContext = func(net.Listener) context.Context { return WithClient(context.Background(), control) }
	server.Start()
	return server
}

// behindAdmin gives every caller the role that a host without tokens would.
func behindAdmin(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		next.ServeHTTP(w, r.WithContext(new(access.Policy).Identify(r)))
	})
}

func TestEveryProcedureHasARule(t *testing.T) {
	for _, file := range []protoreflect.FileDescriptor{pb.File_rafthost_v1_kv_proto} {
		service := file.Services().Get(0)
		for i := range service.Methods().Len() {
			procedure := "/" + string(service.FullName()) + "/" + string(service.Methods().Get(i).Name())
			if _, ok := rules[procedure]; !ok {
				t.Errorf("%s has no rule", procedure)
			}
		}
	}
}

func TestRequestsShareOneBudget(t *testing.T) {
	const room = 40 << 10
	control, mux := admission.New(budgetBytes, budgetBytes), http.NewServeMux()
	b := &control.Memory
	b.Take(budgetBytes - 2*room)
	meteredMux{mux}.Handle("/", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, err := io.ReadAll(r.Body); connect.CodeOf(err) == connect.CodeResourceExhausted {
			w.WriteHeader(http.StatusTooManyRequests)
		}
	}))
	server := serveAsOneClient(control, mux)
	for size, want := range map[int]int{room: http.StatusOK, room + 1: http.StatusTooManyRequests} {
		res, err := server.Client().Post(server.URL, "", strings.NewReader(strings.Repeat("x", size)))
		if err != nil {
			t.Fatal(err)
		}
		if _ = res.Body.Close(); res.StatusCode != want {
			t.Errorf("%d bytes: status %d, want %d", size, res.StatusCode, want)
		}
	}
	if server.Close(); b.Used() != budgetBytes-2*room {
		t.Errorf("%d bytes were not given back", b.Used()-(budgetBytes-2*room))
	}
}

func TestCallsInFlightAreBounded(t *testing.T) {
	control, mux := admission.New(budgetBytes, budgetBytes), http.NewServeMux()
	b := &control.Memory
	b.Take(budgetBytes - 3*streamBytes)
	entered, leave := make(chan error), make(chan struct{})
	call := admit(func() error { return nil })(func(context.Context, connect.Spec, connect.ServerStream) error {
		entered <- nil
		<-leave
		return nil
	})
	meteredMux{mux}.Handle("/", http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if err := call(r.Context(), connect.Spec{}, nil); err != nil {
			entered <- err
		}
	}))
	server := serveAsOneClient(control, behindAdmin(mux))
	var callers sync.WaitGroup
	for i := range 5 {
		callers.Go(func() {
			if res, err := server.Client().Get(server.URL); err == nil {
				_ = res.Body.Close()
			}
		})
		if err := <-entered; (err == nil) != (i < 3) || err != nil && connect.CodeOf(err) != connect.CodeResourceExhausted {
			t.Errorf("call %d, with room for 3: %v", i+1, err)
		}
	}
	close(leave)
	callers.Wait()
	if server.Close(); b.Used() != budgetBytes-3*streamBytes {
		t.Errorf("%d bytes are in use", b.Used())
	}
}

func TestOnlyLongCallsGoWithoutADeadline(t *testing.T) {
	for procedure, want := range map[string]time.Duration{rpc.KVServicePutProcedure: apiconv.DefaultTimeout, rpc.RangeServiceCountProcedure: time.Hour} {
		synctest.Test(t, func(t *testing.T) {
			stuck := admit(func() error { return nil })(func(ctx context.Context, _ connect.Spec, _ connect.ServerStream) error {
				select {
				case <-ctx.Done():
				case <-time.After(time.Hour):
				}
				return nil
			})
			start := time.Now()
			behindAdmin(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				ctx := context.WithValue(r.Context(), meterKey{}, &meter{client: admission.New(budgetBytes, budgetBytes).NewClient()})
				if err := stuck(ctx, connect.Spec{Procedure: procedure}, nil); err != nil {
					t.Error(err)
				}
			})).ServeHTTP(httptest.NewRecorder(), httptest.NewRequestWithContext(t.Context(), http.MethodPost, "http://localhost/", nil))
			if took := time.Since(start); took != want {
				t.Errorf("%s ended after %v, want %v", procedure, took, want)
			}
		})
	}
}

// A pipeListener accepts one connection in memory.
type pipeListener struct {
	conn   chan net.Conn
	closer sync.Once
}

func (l *pipeListener) Accept() (net.Conn, error) {
	if conn, ok := <-l.conn; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (l *pipeListener) Close() error {
	l.closer.Do(func() { close(l.conn) })
	return nil
}

func (l *pipeListener) Addr() net.Addr { return &net.TCPAddr{} }

func TestSlowClientsAreCutOff(t *testing.T) {
	for name, stall := range map[string]func(http.ResponseWriter, *http.Request) error{
		"sending": func(_ http.ResponseWriter, r *http.Request) error {
			_, err := io.ReadAll(r.Body)
			return err
		},
		"receiving": func(w http.ResponseWriter, _ *http.Request) error {
			_, err := w.Write(make([]byte, 1<<20))
			return err
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			ended, mux := make(chan error), http.NewServeMux()
			meteredMux{mux}.Handle("/", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { ended <- stall(w, r) }))
			client, conn := net.Pipe()
			listener, server := &pipeListener{conn: make(chan net.Conn, 1)}, &http.Server{Handler: mux, ReadHeaderTimeout: time.Hour}
			server.BaseContext = func(net.Listener) context.Context {
				return WithClient(context.Background(), admission.New(budgetBytes, budgetBytes))
			}
			listener.conn <- conn
			go func() { _ = server.Serve(listener) }()
			start := time.Now()
			if _, err := io.WriteString(client, "POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\nonly some"); err != nil {
				t.Fatal(err)
			}
			if err := <-ended; err == nil || time.Since(start) != apiconv.SlowClient {
				t.Errorf("a client that stopped %s: %v after %v", name, err, time.Since(start))
			}
			_ = client.Close()
			_ = server.Shutdown(context.Background())
		})
	}
}

func TestAStreamsLargeMessageHasItsRoomBeforeItIsRead(t *testing.T) {
	const length = 1 << 20
	message := append(binary.BigEndian.AppendUint32([]byte{0}, length), make([]byte, length)...)
	for room, fits := range map[int]bool{4 * length: true, length: false} {
		synctest.Test(t, func(t *testing.T) {
			client := admission.New(int64(room), budgetBytes).NewClient()
			m := &meter{ctx: t.Context(), body: io.NopCloser(bytes.NewReader(message)), client: client, enveloped: true, reading: time.NewTimer(time.Hour)}
			if err := m.awaitMessage(); (err == nil) != fits {
				t.Fatalf("with room for %d bytes: %v", room, err)
			} else if !fits {
				return
			}
			reserved := client.Memory.Used()
			if got, err := io.ReadAll(m); err != nil || !bytes.Equal(got, message) || client.Memory.Used() != reserved {
				t.Errorf("read %d bytes (%v), and %d are charged where %d were reserved", len(got), err, client.Memory.Used(), reserved)
			}
			if m.rest(); client.Memory.Used() != 0 || m.awaitMessage() != nil {
				t.Errorf("%d bytes are still charged, or the stream's end is an error", client.Memory.Used())
			}
			if _, err := m.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
				t.Errorf("the stream ends with %v", err)
			}
		})
	}
}
