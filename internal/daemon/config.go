package daemon

import (
	"cmp"
	"fmt"
	"log/slog"
	"time"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/quic"
	"github.com/rafthost/raft-host/transport/tcp"
)

// Config describes one daemon.
type Config struct {
	// Host configures the host, but for its Labels, Machines and providers. Its
	// Logger must be set. Without a Transport, it gets the one described below.
	Host host.Config
	// Transport is "quic" or "tcp", and Listen is its address.
	Transport, Listen string
	Identity          *identity.Identity
	Zone              string
	// Shards and Replicas are for founding a cluster.
	Shards, Replicas int
	// ReplaceAfter, MaxMoves and MinFreeBytes are those of a cluster.Config.
	ReplaceAfter time.Duration
	MaxMoves     int
	MinFreeBytes int64
	// MemoryBytes is the daemon's memory, from which its budgets follow. Zero is DefaultMemoryBytes.
	MemoryBytes int64
	// CacheBytes is the store's block cache. Zero is a share of MemoryBytes.
	CacheBytes int64
	// SplitBytes is the size past which a shard is split. Zero is the default.
	SplitBytes int64

	// API is the API's address, and APIAdvertise the one that clients are told.
	API, APIAdvertise string
	Access            admin.Access

	// Redis, unless empty, is the address for Redis clients, and RedisAdvertise
	// the one that they are told. RedisRedirect sends them to a key's leader.
	Redis, RedisAdvertise string
	RedisRedirect         bool
}

// peerAddr is where other hosts reach this one, but for a port that is yet to be chosen.
func (c *Config) peerAddr() string { return cmp.Or(c.Host.Advertise, c.Listen) }

func listenForPeers(cfg Config, log *slog.Logger) (transport.Transport, error) {
	if cfg.Host.Transport != nil {
		return cfg.Host.Transport, nil
	}
	switch cfg.Transport {
	case "quic":
		return quic.Config{Logger: log, MeterProvider: cfg.Host.MeterProvider}.Listen(cfg.Listen, cfg.Identity)
	case "tcp":
		return tcp.Config{Logger: log}.Listen(cfg.Listen, cfg.Identity)
	}
	return nil, fmt.Errorf("unknown transport %q", cfg.Transport)
}
