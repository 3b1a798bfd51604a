package admin

import (
	"context"
	"io"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/internal/client/apiconv"
)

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

func TestHTTPConnectionsThatGoNowhereAreClosed(t *testing.T) {
	const (
		get     = "GET / HTTP/1.1\r\nHost: localhost\r\n"
		preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + "\x00\x00\x00\x04\x00\x00\x00\x00\x00"
		// The server's settings begin with these two: the largest frame, and 256 streams.
		settings = "\x00\x05\x00\x00\x40\x00" + "\x00\x03\x00\x00\x01\x00"
	)
	for name, c := range map[string]struct {
		send, want string
		after      time.Duration
	}{
		"silent":             {"", "", headerTimeout},
		"unfinished headers": {get, "", headerTimeout},
		"huge headers":       {get + "Cookie: " + strings.Repeat("x", 2*maxHeaderBytes), "431", 0},
		"unfinished body":    {get + "Content-Length: 9\r\n\r\nsome", "", apiconv.SlowClient},
		"idle":               {get + "\r\n", "404", idleTimeout},
		"deaf to pings":      {preface, settings, apiconv.SlowClient + 15*time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			client, conn := net.Pipe()
			listener := &pipeListener{conn: make(chan net.Conn, 1)}
			listener.conn <- conn
			server := newHTTPServer(http.NotFoundHandler(), nil, smallBufferBytes, slog.New(slog.DiscardHandler))
			go func() { _ = server.Serve(listener) }()
			go func() { _, _ = io.WriteString(client, c.send) }()
			start := time.Now()
			_ = client.SetReadDeadline(start.Add(time.Hour))
			got, _ := io.ReadAll(client)
			if took := time.Since(start).Truncate(time.Second); took != c.after || !strings.Contains(string(got), c.want) {
				t.Errorf("%s: closed after %v with %q; want %v and %q", name, took, got, c.after, c.want)
			}
			_ = client.Close()
			_ = server.Shutdown(context.Background())
		})
	}
}
