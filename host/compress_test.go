package host_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// A bulkCounter counts the bytes written to the bulk connections that it dials.
type bulkCounter struct {
	transport.Transport
	bytes *atomic.Int64
}

func (b bulkCounter) Dial(ctx context.Context, addr string, lane transport.Lane) (transport.Conn, error) {
	conn, err := b.Transport.Dial(ctx, addr, lane)
	if err != nil || lane != transport.Bulk {
		return conn, err
	}
	return countedBulkConn{conn, b.bytes}, nil
}

type countedBulkConn struct {
	transport.Conn
	bytes *atomic.Int64
}

func (c countedBulkConn) Write(p []byte) (int, error) {
	c.bytes.Add(int64(len(p)))
	return c.Conn.Write(p)
}

// A repeater holds a text that each command lengthens by so many letters.
type repeater struct{ Text string }

func (r *repeater) Apply(n int, _ shard.Stamp) (int, error) {
	r.Text += strings.Repeat("a", n)
	return len(r.Text), nil
}

func (r *repeater) Query(struct{}) (int, error) { return len(r.Text), nil }

func TestSnapshotsAreCompressed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 2 << 20
		var sent atomic.Int64
		ctx, kind := t.Context(), shard.InMemory("repeater", &repeater{})
		c := hosttest.New(t, hosttest.Config{
			Hosts: []string{"a", "b"}, Machines: map[string]shard.Factory{"repeater": kind.Open},
			Configure: func(c *host.Config) { c.Transport = bulkCounter{c.Transport, &sent} },
		})
		a := c.Host("a")
		if err := a.Create(ctx, host.Spec{ID: 1, Kind: "repeater", Voters: c.IDs("a")}); err != nil {
			t.Fatal(err)
		}
		_, err := host.Bind(kind, a.Shard(1)).Write(ctx, size)
		if err := errors.Join(err, a.Shard(1).Change(ctx, shard.Change{Voters: c.IDs("b")})); err != nil {
			t.Fatal(err)
		}
		if n, err := host.Bind(kind, c.Host("b").Shard(1)).Read(ctx, struct{}{}); err != nil || n != size || sent.Load() > size/4 {
			t.Errorf("%d of %d bytes arrived, and took %d on the wire: %v", n, size, sent.Load(), err)
		}
	})
}
