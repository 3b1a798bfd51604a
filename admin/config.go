package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/netaddr"
	"github.com/rafthost/raft-host/internal/base/oslimit"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/internal/operator/clusterapi"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/identity"
)

// AddrLabel is the key, in each member's Labels, of the address at which it serves.
const AddrLabel = clusterapi.Label

// Config describes how a host is operated. The zero value serves on 127.0.0.1:7400,
// where the raft-host command looks first.
type Config struct {
	// Addr is the TCP address to serve on.
	Addr string
	// Advertise is the address that the other hosts give out for this one. The default
	// is Addr, with the machine of the host's peer address in place of a wildcard.
	Advertise string
	// Access says who is let in.
	Access Access
	// Service names the application in traces and metrics. The default is the program's name.
	// The commands take "raft-host" to be the key-value store, and back that up key by key.
	Service string
	// Ready, unless nil, returns why the application takes no requests now, or nil.
	// The route /readyz asks it once the cluster is ready. It must be quick.
	Ready func() error
	// Storage, unless nil, is what the state machines keep their data in, such as a
	// statedb.DB. Once it is done, [Run] and [Server.Serve] return its error. If it has
	// a method Meter, as that does, its metrics are served with the host's. If it has a
	// method ShardBytes, that is the default of the field with that name.
	Storage interface {
		Done() <-chan struct{}
		Err() error
	}
	// ShardBytes, unless nil, returns about how many bytes this host's replica of a shard takes
	// on disk, if it can tell. The command "shard list" shows it. It must be quick.
	ShardBytes func(shard.ID) (bytes uint64, known bool)
	// Identity, unless nil, is that of the host's transport. The fingerprints of its cluster keys,
	// or the expiry of its certificates, are shown in metrics and by the command "host credentials".
	Identity *identity.Identity

	// MaxConnections bounds the connections that [Server.Serve] keeps open. It is never
	// more than 4,096 or a quarter of the process's limit on files, which is the default.
	MaxConnections int
	// ConnContext is that of the [http.Server] behind [Server.Serve].
	ConnContext func(context.Context, net.Conn) context.Context

	// Slots, if it has a Kind, makes the commands show and split one key space by slots.
	Slots Slots
}

// Access says who may use a host's port. With none of it set, that is anyone on the
// same machine. To serve other machines, set all three files, or else Insecure.
// The files are read again when they change.
type Access struct {
	// CertFile and KeyFile are the PEM files that turn TLS on.
	CertFile, KeyFile string
	// TokensFile lists bearer tokens, one a line, as "ROLE TOKEN [name=NAME] [prefix=PREFIX]...".
	// The roles are monitor, read, write and admin. In a prefix, %XX stands for any byte.
	TokensFile string
	// Insecure serves other machines without TLS or tokens.
	Insecure bool
	// HostNames are more DNS names by which a host without tokens may be reached. Other
	// names are refused, because a web page can point its own name at any address.
	HostNames []string
}

// Slots describes a key space in which every key begins with its hash slot, and whose
// shards therefore divide only between slots.
type Slots struct {
	// Kind names the space.
	Kind string
	// Count is the number of slots.
	Count int
	// Key returns the key at which a slot, from 0 to Count-1, begins. The keys must rise.
	Key func(slot int) string
}

func (cfg Config) withDefaults() Config {
	cfg.Addr = cmp.Or(cfg.Addr, remote.DefaultEndpoint)
	if len(os.Args) > 0 {
		cfg.Service = cmp.Or(cfg.Service, filepath.Base(os.Args[0]))
	}
	cfg.MaxConnections = min(cmp.Or(cfg.MaxConnections, maxConnections), maxConnections, oslimit.ClientFiles()/3)
	if storage, ok := cfg.Storage.(interface{ ShardBytes(shard.ID) (uint64, bool) }); ok && cfg.ShardBytes == nil {
		cfg.ShardBytes = storage.ShardBytes
	}
	return cfg
}

func (cfg Config) check(h *host.Config) error {
	for _, addr := range []string{cfg.Addr, cmp.Or(cfg.Advertise, cfg.Addr)} {
		if _, _, err := net.SplitHostPort(addr); err != nil {
			return fmt.Errorf("the address %q is not HOST:PORT", addr)
		}
	}
	switch {
	case h.TracerProvider != nil || h.MeterProvider != nil:
		return errors.New("leave the host's TracerProvider and MeterProvider nil: package admin sets them, and exports as the OTEL_* variables say")
	case cfg.MaxConnections < 0:
		return errors.New("MaxConnections cannot be negative")
	case cfg.Slots.Kind != "" && (cfg.Slots.Count < 1 || cfg.Slots.Key == nil):
		return fmt.Errorf("the slots of %q need a Count and a Key", cfg.Slots.Kind)
	}
	return nil
}

// peerMachine returns the name or the IP address at which other hosts reach h.
func peerMachine(h *host.Config) string {
	addr := cmp.Or(h.Advertise, h.Founders[h.Name])
	if addr == "" && h.Transport != nil {
		addr = h.Transport.Addr()
	}
	return netaddr.Machine(addr)
}
