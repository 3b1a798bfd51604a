package host_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

// counter counts its commands. Its snapshots are padded to the size in Params.
type counter struct {
	n   uint64
	pad int
}

func (c *counter) bytes() []byte { return binary.BigEndian.AppendUint64(nil, c.n) }

func (c *counter) Apply(commands []shard.Command) error {
	for i := range commands {
		c.n++
		commands[i].Result = c.bytes()
	}
	return nil
}

func (c *counter) Query([]byte) ([]byte, error) { return c.bytes(), nil }

func (c *counter) Snapshot() (shard.Snapshot, error) {
	return snapshot{bytes.NewReader(append(c.bytes(), make([]byte, c.pad<<10)...))}, nil
}

func (c *counter) Restore(r io.Reader) error { return binary.Read(r, binary.BigEndian, &c.n) }

type snapshot struct{ io.WriterTo }

func (snapshot) Close() error { return nil }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestShardsMoveAndSurviveARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
		defer cancel()
		network, dir := memory.NewNetwork(), t.TempDir()
		founders := map[string]string{"a": "a", "b": "b", "c": "c", "d": "d", "e": "e"}
		open := func() (hosts []*host.Host) {
			for _, name := range []string{"a", "b", "c", "d", "e"} {
				tr, err := network.Listen(name)
				must(t, err)
				h, err := host.Open(host.Config{
					Name: name, Dir: dir + "/" + name, Transport: tr, Founders: founders, LogBytes: 64 << 10,
					Logger: slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
					Machines: map[string]shard.Factory{"counter": func(i shard.Info) (shard.StateMachine, error) {
						return &counter{pad: int(i.Params[0])}, nil
					}},
				})
				must(t, err)
				t.Cleanup(func() { must(t, h.Close()) })
				hosts = append(hosts, h)
			}
			return hosts
		}
		hosts := open()
		must(t, hosts[0].Ready(ctx))
		ids := hosts[0].Founders()
		must(t, hosts[4].Create(ctx,
			host.Spec{ID: 1, Kind: "counter", Params: []byte{0}, Voters: ids[:3]},
			host.Spec{ID: 2, Kind: "counter", Params: []byte{200}, Voters: ids[:3]}))
		var want uint64
		write := func() {
			for i := range 200 {
				want++
				for id := range shard.ID(2) {
					got, err := hosts[i%5].Shard(id+1).Write(ctx, nil)
					must(t, err)
					read, err := hosts[(i+1)%5].Shard(id+1).Read(ctx, nil)
					must(t, err)
					if binary.BigEndian.Uint64(got) != want || !bytes.Equal(got, read) {
						t.Fatalf("write %d gave %x, and a read after it %x", want, got, read)
					}
				}
			}
		}
		write()
		for id := range shard.ID(2) {
			must(t, hosts[0].Shard(id+1).Change(ctx, shard.Change{Voters: ids[2:]}))
		}
		time.Sleep(5 * time.Second)
		write()
		time.Sleep(5 * time.Second)
		for i, h := range hosts {
			replicas, err := h.Replicas(ctx)
			must(t, err)
			if (len(replicas) == 2) != (i >= 2) || i >= 2 && !replicas[0].Asleep {
				t.Errorf("host %d holds %+v", i, replicas)
			}
			must(t, h.Close())
		}
		hosts = open()
		write()
		sums, err := hosts[0].Shard(2).Checksums(ctx)
		must(t, err)
		for _, s := range sums {
			if must(t, s.Err); s.Sum != sums[0].Sum {
				t.Errorf("the replicas differ: %v", sums)
			}
		}
	})
}

func TestEveryKindOfEventHasAName(t *testing.T) {
	for k := host.EventKind(0); k <= host.ReplicaAdded+1; k++ {
		known := k >= host.LeaderChanged && k <= host.ReplicaAdded
		if name := k.String(); name == "" || known == (name == fmt.Sprint("event ", uint8(k))) {
			t.Errorf("kind %d is named %q", uint8(k), name)
		}
	}
}
