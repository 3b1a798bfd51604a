// Package daemon assembles the daemon: a host with the store on it, and the
// fronts through which clients reach them.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/base/netaddr"
	"github.com/rafthost/raft-host/internal/daemon/admission"
	"github.com/rafthost/raft-host/internal/daemon/leaders"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/kv"
)

// resignTimeout bounds the hand-over of leaderships when the daemon stops.
const resignTimeout = 5 * time.Second

var (
	errStarting = errors.New("the host is still founding or joining its cluster")
	errStopping = errors.New("the host is stopping")
)

// A Server is one running daemon.
type Server struct {
	log     *slog.Logger
	admin   *admin.Server
	cluster *cluster.Cluster
	db      *kv.DB
	store   *kv.Store
	leaders *leaders.Table

	memory    memoryPlan
	admission *admission.Control

	// life ends when the daemon starts to close, or with the fault as its cause.
	life    context.Context
	end     context.CancelCauseFunc
	ready   atomic.Bool
	work    sync.WaitGroup
	closers []func() error // in order of opening
}

// Start opens the data and the listeners. It does not wait for other hosts.
func Start(cfg Config) (*Server, error) {
	s := &Server{log: cfg.Host.Logger.With("host", cfg.Host.Name)}
	s.memory = cfg.memoryPlan()
	s.admission = admission.New(s.memory.clients, s.memory.host)
	cfg.Host.MemoryBytes, cfg.CacheBytes = s.memory.host, s.memory.cache
	s.life, s.end = context.WithCancelCause(context.Background())
	if err := s.open(cfg); err != nil {
		return nil, errors.Join(datadir.Advise(err), s.Close())
	}
	return s, nil
}

// open claims the ports first, so that a start that is refused leaves no data.
func (s *Server) open(cfg Config) error {
	cfg.Host.Advertise = cmp.Or(cfg.Host.Advertise, cfg.Host.Founders[cfg.Host.Name])
	if netaddr.IsWildcard(netaddr.Machine(cfg.peerAddr())) {
		return fmt.Errorf("other hosts cannot dial %s: give --advertise", cfg.peerAddr())
	}
	if err := s.listenForClients(&cfg); err != nil {
		return err
	}
	peers, err := listenForPeers(cfg, s.log)
	if err != nil {
		return fmt.Errorf("peer address: %w", err)
	}
	s.onClose(func() error {
		_ = peers.Close() // the host may have closed it
		return nil
	})
	cfg.Host.Transport = peers
	redisListener, err := s.listenForRedis(cfg)
	if err != nil {
		return err
	}
	if err := s.openStore(cfg); err != nil {
		return err
	}
	s.serveHTTP(cfg)
	if redisListener != nil {
		s.serveRedis(redisListener, cfg.RedisRedirect)
	}
	s.log.Info("listening", "api", s.admin.ListenAddr().String(), "peers", peers.Addr(), "transport", cfg.Transport)
	return nil
}

func (s *Server) openStore(cfg Config) error {
	db, err := openDB(cfg.Host, kv.Config{Logger: s.log, CacheBytes: cfg.CacheBytes, SplitBytes: cfg.SplitBytes})
	if err != nil {
		return err
	}
	s.db = db
	s.onClose(db.Close)
	if err := db.Meter(cfg.Host.MeterProvider); err != nil {
		return err
	}
	space, err := db.Space(cfg.Shards)
	if err != nil {
		return err
	}
	s.cluster, err = cluster.Open(cluster.Config{
		Host: cfg.Host, Replicas: cfg.Replicas, Spaces: []cluster.Space{space},
		ReplaceAfter: cfg.ReplaceAfter, MaxMoves: cfg.MaxMoves, MinFreeBytes: cfg.MinFreeBytes,
	})
	if err != nil {
		return err
	}
	s.onClose(s.cluster.Close)
	s.work.Go(func() { s.watchDir(cfg.Host.Dir) })
	events := s.cluster.Host().Events(s.life)
	s.work.Go(func() { s.logEvents(s.cluster.Host(), events) })
	s.leaders = leaders.Watch(s.life, s.cluster.Host())
	s.store = kv.NewStore(s.cluster, db)
	s.onClose(s.store.Close)

	s.work.Go(func() {
		select {
		case <-db.Done():
			s.end(db.Err())
		case <-s.life.Done():
		}
	})
	s.work.Go(func() {
		if err := s.Ready(s.life); err != nil {
			s.end(explainStop(err, cfg.Host))
			return
		}
		s.log.Info("ready")
	})
	return nil
}

func (s *Server) onClose(closer func() error) { s.closers = append(s.closers, closer) }

// APIAddr returns the address at which clients reach the API.
func (s *Server) APIAddr() string { return s.admin.Addr() }

// Cluster returns the daemon's part in the cluster.
func (s *Server) Cluster() *cluster.Cluster { return s.cluster }

// Ready waits until the daemon takes requests.
func (s *Server) Ready(ctx context.Context) error {
	if err := s.cluster.Ready(ctx); err != nil {
		return err
	}
	s.ready.Store(true)
	return nil
}

// serving returns why the daemon takes no requests now, or nil.
func (s *Server) serving() error {
	switch {
	case s.life.Err() != nil:
		return errStopping
	case !s.ready.Load():
		return errStarting
	}
	return nil
}

// Wait returns nil when ctx ends, or earlier the fault that stopped the daemon.
func (s *Server) Wait(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return nil
	case <-s.life.Done():
		return datadir.Advise(context.Cause(s.life))
	}
}

// Reload reads the clients' tokens and the API's certificate again now.
func (s *Server) Reload() { s.admin.Reload() }

// Resign hands the host's leaderships over, ahead of Close. It goes on serving
// meanwhile, by forwarding.
func (s *Server) Resign() {
	ctx, cancel := context.WithTimeout(s.life, resignTimeout)
	defer cancel()
	if err := s.cluster.Host().Resign(ctx); err != nil {
		s.log.Warn("stopping with leaderships that no other host took", "error", err)
	}
}

// Close answers the requests in flight, briefly, and closes everything.
func (s *Server) Close() error {
	s.end(errStopping)
	var errs []error
	for _, closer := range slices.Backward(s.closers) {
		errs = append(errs, closer())
	}
	s.closers = nil
	s.work.Wait()
	return errors.Join(errs...)
}
