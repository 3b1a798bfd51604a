package daemon_test

import (
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/daemon"
	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/transport/identity"
)

// BenchmarkClient has three daemons and 512 callers in one process, so that one
// profile shows a request's whole way.
func BenchmarkClient(b *testing.B) {
	id, err := identity.FromKey(identity.GenerateKey())
	if err != nil {
		b.Fatal(err)
	}
	port, founders := harness.Ports(b), map[string]string{}
	for i, name := range []string{"a", "b", "c"} {
		founders[name] = fmt.Sprint("127.0.0.1:", port+i)
	}
	var endpoints []string
	for name, addr := range founders {
		s, err := daemon.Start(daemon.Config{
			Host:      host.Config{Name: name, Dir: b.TempDir(), Founders: founders, Logger: slog.New(slog.DiscardHandler)},
			Transport: "quic", Listen: addr, Identity: id, Shards: 16, API: "127.0.0.1:0",
		})
		if err != nil {
			b.Fatal(err)
		}
		b.Cleanup(func() { _ = s.Close() })
		endpoints = append(endpoints, s.APIAddr())
	}
	kv, err := client.New(client.Config{Endpoints: endpoints})
	if err != nil {
		b.Fatal(err)
	}
	defer kv.Close()

	keys, value := make([][]byte, 10_000), make([]byte, 256)
	for i := range keys {
		keys[i] = fmt.Append(nil, "key/", i)
	}
	put := func(key []byte) error {
		_, err := kv.Put(b.Context(), key, value)
		return err
	}
	get := func(key []byte) error {
		_, err := kv.Get(b.Context(), key)
		return err
	}
	run := func(b *testing.B, n int, call func(key []byte) error) {
		var next atomic.Int64
		var callers sync.WaitGroup
		b.ReportAllocs()
		for range 512 {
			callers.Go(func() {
				for i := int(next.Add(1)); i <= n; i = int(next.Add(1)) {
					if err := call(keys[i%len(keys)]); err != nil {
						b.Error(err)
						return
					}
				}
			})
		}
		callers.Wait()
	}
	run(b, len(keys), put)
	b.Run("put", func(b *testing.B) { run(b, b.N, put) })
	b.Run("get", func(b *testing.B) { run(b, b.N, get) })
}
