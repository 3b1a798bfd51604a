// Package redis serves the store to Redis clients, over RESP2 and RESP3.
//
// A connection parses all that has arrived, turns each command on keys into a
// transaction of the store, submits them together, and answers them in order.
package redis

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/daemon/admission"
	"github.com/rafthost/raft-host/internal/daemon/leaders"
	"github.com/rafthost/raft-host/kv"
)

// Label is the label under which a host tells the others its Redis address.
const Label = "redis"

const (
	// requestTimeout is how long a command waits for a quorum.
	requestTimeout = 10 * time.Second
	// slowClient is how long a client may take to authenticate, or stall in the
	// middle of a command or of a reply.
	slowClient  = 30 * time.Second
	acceptPause = 100 * time.Millisecond
)

// A Policy is the part of an [admin.Server] that says who is let in.
type Policy interface {
	Caller(token, from string) admin.Caller
	TLS() *tls.Config
}

// Config is what the front serves.
type Config struct {
	Cluster   *cluster.Cluster
	Store     *kv.Store
	Leaders   *leaders.Table
	Policy    Policy
	Admission *admission.Control
	// Redirect answers MOVED for a key whose shard another host leads.
	Redirect bool
	// MaxClients is the listener's limit on connections, which clients may ask for.
	MaxClients int
	Log        *slog.Logger
}

// A Server serves the connections of one listener.
type Server struct {
	Config
	keys     *cluster.Keys
	listener net.Listener
	started  time.Time
	surveyor surveyor
	notifier notifier
	// clients is the connections now open, and lastID all there have been.
	clients, lastID atomic.Int64

	// reading ends when the server takes no more commands, and life when it gives
	// up on those that it took.
	reading, life    context.Context
	stopReading, end context.CancelFunc
	work             sync.WaitGroup
}

// Serve starts to serve a listener, which it closes in the end.
func Serve(listener net.Listener, cfg Config) *Server {
	s := &Server{Config: cfg, keys: cfg.Cluster.Keys(kv.Kind), listener: listener, started: time.Now()}
	s.life, s.end = context.WithCancel(context.Background())
	s.reading, s.stopReading = context.WithCancel(s.life)
	s.notifier.server, s.notifier.starting = s, make(chan struct{}, 1)
	s.work.Go(s.accept)
	return s
}

func (s *Server) accept() {
	for s.reading.Err() == nil {
		socket, err := s.listener.Accept()
		if err == nil {
			s.work.Go(func() { s.serve(socket) })
		} else if !errors.Is(err, net.ErrClosed) { // such as too many open files
			s.Log.Warn("cannot accept a Redis connection", "error", err)
			time.Sleep(acceptPause)
		}
	}
}

// Close gives the commands in flight some time to be answered, since a client
// may resend one that is not, and closes every connection.
func (s *Server) Close(grace time.Duration) {
	s.stopReading()
	_ = s.listener.Close() // it takes no more connections either way
	defer time.AfterFunc(grace, s.end).Stop()
	s.work.Wait()
	s.end()
}
