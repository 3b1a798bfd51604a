package loopback

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/quic"
)

// A Cluster is a set of hosts in this process.
type Cluster struct {
	// Hosts are the founders, named 1, 2 and so on.
	Hosts []*host.Host
	dir   string
}

// Open founds a cluster of n hosts that run the given state machines, and log
// only errors, to standard error.
func Open(n int, machines map[string]shard.Factory) (_ *Cluster, err error) {
	if n < 1 {
		return nil, fmt.Errorf("a cluster cannot have %d hosts", n)
	}
	key, err := identity.FromKey(identity.GenerateKey())
	if err != nil {
		return nil, err
	}
	c := new(Cluster)
	if c.dir, err = os.MkdirTemp("", "raft-host-"); err != nil {
		return nil, err
	}
	var configs []host.Config
	defer func() {
		if err != nil {
			for _, unopened := range configs {
				err = errors.Join(err, unopened.Transport.Close())
			}
			err = errors.Join(err, c.Close())
		}
	}()
	founders := make(map[string]string)
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
	for i := range n {
		t, err := quic.Config{Logger: logger}.Listen("127.0.0.1:0", key)
		if err != nil {
			return nil, err
		}
		name := strconv.Itoa(i + 1)
		founders[name] = t.Addr()
		configs = append(configs, host.Config{
			Name: name, Dir: filepath.Join(c.dir, name), Transport: t, Founders: founders, Machines: machines, Logger: logger,
		})
	}
	for len(configs) > 0 {
		h, err := host.Open(configs[0])
		if configs = configs[1:]; err != nil {
			return nil, err
		}
		c.Hosts = append(c.Hosts, h)
	}
	return c, nil
}

// Close closes the hosts and deletes their data.
func (c *Cluster) Close() error {
	var errs []error
	for _, h := range c.Hosts {
		errs = append(errs, h.Close())
	}
	return errors.Join(append(errs, os.RemoveAll(c.dir))...)
}
