package daemon_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/daemon"
	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/quic"
	"github.com/rafthost/raft-host/transport/tcp"
)

var quiet = slog.New(slog.DiscardHandler)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openFiles(t *testing.T) (files []string) {
	links, err := filepath.Glob("/proc/self/fd/*")
	must(t, err)
	for _, link := range links {
		if file, err := os.Readlink(link); err == nil {
			files = append(files, file)
		}
	}
	return files
}

// eachWithoutLeaks runs a test on each transport, and requires that it leaves no
// goroutine and no open file.
func eachWithoutLeaks(t *testing.T, test func(t *testing.T, network string, id *identity.Identity, addrs map[string]string)) {
	// The collector would close a forgotten file.
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	id, err := identity.FromKey(identity.GenerateKey())
	must(t, err)
	for _, network := range []string{"quic", "tcp"} {
		port := harness.Ports(t)
		addrs := map[string]string{}
		for i, name := range []string{"a", "b", "redis a", "redis b"} {
			addrs[name] = fmt.Sprint("127.0.0.1:", port+i)
		}
		goroutines, files := goleak.IgnoreCurrent(), openFiles(t)
		t.Run(network, func(t *testing.T) { test(t, network, id, addrs) })
		goleak.VerifyNone(t, goroutines)
		if leaked := slices.DeleteFunc(openFiles(t), func(f string) bool { return slices.Contains(files, f) }); len(leaked) > 0 {
			t.Errorf("on %s, these are still open: %v", network, leaked)
		}
	}
}

func TestHostsClosedInTheMiddleOfASnapshotLeakNothing(t *testing.T) {
	eachWithoutLeaks(t, func(t *testing.T, network string, id *identity.Identity, addrs map[string]string) {
		ctx, cancel := context.WithTimeout(t.Context(), harness.Patience)
		defer cancel()
		var machines testmachine.Machines
		open := func(name string) *host.Host {
			var peers transport.Transport
			var err error
			if network == "quic" {
				peers, err = quic.Config{Logger: quiet}.Listen(addrs[name], id)
			} else {
				peers, err = tcp.Config{Logger: quiet}.Listen(addrs[name], id)
			}
			must(t, err)
			h, err := host.Open(host.Config{
				Name: name, Dir: t.TempDir(), Transport: peers, Logger: quiet, Machines: machines.Factories(), SnapshotBytesPerSecond: 256 << 10,
				Founders: map[string]string{"a": addrs["a"], "b": addrs["b"]},
			})
			must(t, err)
			t.Cleanup(func() { must(t, h.Close()) })
			return h
		}
		a, b := open("a"), open("b")
		must(t, a.Ready(ctx))
		must(t, a.Create(ctx, host.Spec{ID: 1, Kind: testmachine.Memory, Params: testmachine.Padding(64 << 20), Voters: []shard.HostID{a.ID()}}))
		_, err := b.Shard(1).Write(ctx, nil)
		must(t, err)
		must(t, a.Shard(1).StartChange(ctx, shard.Change{Voters: a.Founders()}))
		harness.Eventually(t, func() error {
			if n := machines.Written.Load(); n < 512<<10 || machines.Views.Load() == 0 {
				return fmt.Errorf("%d bytes of a snapshot have been written", n)
			}
			return nil
		})
		must(t, errors.Join(a.Close(), b.Close()))
		if n := machines.Views.Load(); n != 0 {
			t.Errorf("%d snapshots are still open", n)
		}
	})
}

func TestDaemonsClosedUnderTheirClientsLeakNothing(t *testing.T) {
	eachWithoutLeaks(t, func(t *testing.T, network string, id *identity.Identity, addrs map[string]string) {
		dir := t.TempDir()
		config := func(name string) daemon.Config {
			return daemon.Config{
				Host:      host.Config{Name: name, Dir: filepath.Join(dir, name), Founders: map[string]string{"a": addrs["a"], "b": addrs["b"]}, Logger: quiet},
				Transport: network, Listen: addrs[name], Identity: id, Shards: 2, Replicas: 2, API: "127.0.0.1:0", Redis: addrs["redis "+name],
			}
		}
		start := func(name string) *daemon.Server {
			s, err := daemon.Start(config(name))
			must(t, err)
			t.Cleanup(func() { must(t, s.Close()) })
			return s
		}
		must(t, start("a").Close()) // while it waits for the other founder
		a := start("a")
		takenPort, takenDir := config("b"), config("b")
		takenPort.Redis, takenDir.Host.Dir = addrs["redis a"], config("a").Host.Dir
		for _, cfg := range []daemon.Config{takenPort, takenDir} {
			if _, err := daemon.Start(cfg); err == nil {
				t.Fatalf("a daemon started with %+v", cfg)
			}
		}
		b := start("b")

		kv, err := client.New(client.Config{Endpoints: []string{a.APIAddr(), b.APIAddr()}, Timeout: harness.Patience})
		must(t, err)
		defer kv.Close()
		_, err = kv.Put(t.Context(), []byte("k"), []byte("v"))
		must(t, err)
		must(t, b.Close())

		// One write waits for a quorum, and one client has stalled in a request.
		var sockets []net.Conn
		for addr, text := range map[string]string{addrs["redis a"]: "SET k w\r\n", a.APIAddr(): "GET /healthz HTTP/1.1\r\n"} {
			socket, err := net.Dial("tcp", addr)
			must(t, err)
			defer socket.Close()
			_, err = io.WriteString(socket, text)
			must(t, err)
			sockets = append(sockets, socket)
		}
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		if _, err := kv.Put(ctx, []byte("k"), nil); err == nil {
			t.Error("a write succeeded without a quorum")
		}
		must(t, a.Close())
		for _, socket := range sockets {
			must(t, socket.SetReadDeadline(time.Now().Add(5*time.Second)))
			if _, err := io.ReadAll(socket); errors.Is(err, os.ErrDeadlineExceeded) {
				t.Errorf("the connection to %s is still open", socket.RemoteAddr())
			}
		}
	})
}
