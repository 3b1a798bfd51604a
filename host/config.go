package host

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// Config describes a host. Name, Dir and Transport are required.
type Config struct {
	// Name is the host's label: 1 to 63 printable bytes, without ',' or '='.
	Name string
	// Dir is the data directory, which the host creates and locks. The host uses
	// the names identity, lock, log and snapshots in it, and leaves the rest to
	// the application.
	Dir string
	// Transport connects the host to its peers. The host closes it, even if Open fails.
	Transport transport.Transport
	// Advertise is the address that peers dial. The default is the transport's.
	Advertise string

	// Founders founds a cluster. It maps each founder's name to its address, and
	// is the same on all of them.
	Founders map[string]string
	// Join joins a cluster through the address of any of its hosts. With neither
	// Founders nor Join the host founds a cluster alone. With both it founds if it is a
	// founder and the others have not done so without it, and otherwise joins. Once Dir
	// belongs to a cluster, both only give addresses at which to look for hosts that have moved.
	Join []string
	// Labels are told to every host: a zone, say, or the address of an API.
	Labels map[string]string

	// Machines opens state machines, by kind. Open calls it for the stored replicas.
	Machines map[string]shard.Factory

	// AppVersion is the highest version of its own commands and data that the
	// application understands. It must understand all lower ones, and use none
	// above [Host.AppVersion]. A host below the cluster's can neither start nor join.
	AppVersion uint32
	// MaxLevel holds the host, and so its cluster, at or below a [Host.Level]. With
	// 1, hosts of the first release can join a cluster that this one founds. The
	// default is the highest level of this release.
	MaxLevel uint32

	// ElectionTimeout is how long a leader may be silent. Heartbeats come ten
	// times as often. It should be the same on all hosts. The default is 1 s.
	ElectionTimeout time.Duration
	// LogBytes is how much the log grows on disk before it is collected. The
	// default is 256 MiB.
	LogBytes int64
	// CatchUpBytes is how much more log may stay on disk for replicas on other hosts
	// that lag, which then need no snapshot. It must hold what is written while the
	// largest shard is copied. No more than a quarter of the disk's free space is used
	// for it. The default is 1 GiB, and a negative size means none.
	CatchUpBytes int64
	// MemoryBytes bounds the log in memory, and sets the smaller bounds on
	// requests, on unapplied entries and on queues. The default is 256 MiB.
	MemoryBytes int64
	// SnapshotBytesPerSecond bounds all the snapshots that the host sends, and all
	// that it receives. The default is 48 MiB, and a negative rate means no bound.
	SnapshotBytesPerSecond int64
	// SnapshotConcurrency bounds the snapshots in transfer, each way. Unless it is
	// 1, one of them is always left for other peers. The default is 4.
	SnapshotConcurrency int
	// FeedBytes is how much of its latest events a shard keeps once this host watches it, and
	// so how old a cursor may be. It should be the same on all hosts. The default is 16 MiB.
	FeedBytes int64

	// Logger defaults to [slog.Default].
	Logger *slog.Logger

	// SlowRequest is the latency from which the host keeps a read or a write for
	// [Host.Why]. The default is 25 ms. With a negative one it keeps no records at all.
	SlowRequest time.Duration

	// TracerProvider, unless nil, traces the requests whose contexts hold a
	// sampled span, and elections, snapshots and changes of members. Its sampler
	// should keep every root span, as the SDK's default does: use Sample to
	// trace fewer.
	TracerProvider trace.TracerProvider
	// Sample, unless nil, says whether a read or a write whose context holds no
	// span begins a trace. It is called for each, concurrently, and must be quick.
	Sample func(shard.ID) bool
	// DetailedTraces, if positive, is how many of the traces that Sample begins in a second
	// get a span for each stage. The rest have only the request's own, which costs a tenth
	// as much. By default all have their stages, and a caller's trace always has.
	DetailedTraces int
	// MeterProvider, unless nil, gets the host's metrics. They do not name the
	// host, so give each host a provider of its own.
	MeterProvider metric.MeterProvider
}

const (
	defaultBytes        = 256 << 20
	defaultCatchUpBytes = 1 << 30
	defaultFeedBytes    = 16 << 20
	minBytes            = 64 << 10
	minElectionTimeout  = 10 * time.Millisecond

	// inlineBytes is the largest snapshot that goes in a log record or a frame.
	inlineBytes = 64 << 10
	// keepRemoved is how long a small replica's last snapshot is kept after it moves away.
	keepRemoved = time.Hour
	// maxClients and maxResultBytes bound each new shard's table of results.
	maxClients     = 4096
	maxResultBytes = 32 << 20
)

func (c Config) withDefaults() Config {
	c.ElectionTimeout = cmp.Or(c.ElectionTimeout, time.Second)
	c.LogBytes = cmp.Or(c.LogBytes, defaultBytes)
	c.CatchUpBytes = cmp.Or(c.CatchUpBytes, defaultCatchUpBytes)
	c.MemoryBytes = cmp.Or(c.MemoryBytes, defaultBytes)
	c.SnapshotConcurrency = cmp.Or(c.SnapshotConcurrency, 4)
	c.FeedBytes = cmp.Or(c.FeedBytes, defaultFeedBytes)
	c.MaxLevel = cmp.Or(c.MaxLevel, level.Max)
	c.SlowRequest = cmp.Or(c.SlowRequest, 25*time.Millisecond)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c
}

func (c Config) check() error {
	switch {
	case c.Dir == "":
		return errors.New("a host needs a directory")
	case c.ElectionTimeout < minElectionTimeout:
		return fmt.Errorf("the election timeout is %v, and must be at least %v", c.ElectionTimeout, minElectionTimeout)
	case min(c.LogBytes, c.MemoryBytes) < minBytes:
		return fmt.Errorf("LogBytes and MemoryBytes must each be at least %d", minBytes)
	case c.MaxLevel > level.Max:
		return fmt.Errorf("MaxLevel is %d, and this release speaks only up to level %d", c.MaxLevel, level.Max)
	case c.SlowRequest > 0 && c.SlowRequest < time.Millisecond:
		return fmt.Errorf("SlowRequest is %v, and must be at least 1ms, or negative", c.SlowRequest)
	case c.FeedBytes < 0:
		return errors.New("FeedBytes cannot be negative")
	case c.SnapshotConcurrency < 0:
		return errors.New("SnapshotConcurrency cannot be negative")
	}
	return nil
}
