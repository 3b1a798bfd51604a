package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const natsUsage = "run this nats-server `PROGRAM`; by default it is built from the module that peers/go.mod names"

// natsConfig takes a server's name, its address for clients, its folder, its address for
// peers, and the addresses of all three peers.
const natsConfig = `server_name: %q
listen: %q
jetstream { store_dir: %q, sync_interval: always }
cluster { name: bench, listen: %q, routes: ["nats://%s", "nats://%s", "nats://%s"] }
`

// startNATS starts three servers with one key-value bucket of three replicas.
func (s *store) startNATS(ctx context.Context, e *env, given string) error {
	program, err := e.build(ctx, given, "nats-server", "peers", "github.com/nats-io/nats-server/v2")
	if err != nil {
		return err
	}
	addrs, err := freeAddrs(2 * hostCount)
	if err != nil {
		return err
	}
	peers, apis := addrs[:hostCount], map[string]string{}
	for i, api := range addrs[hostCount:] {
		dir := filepath.Join(e.dir, "nats-"+hostName(i))
		config := fmt.Appendf(nil, natsConfig, hostName(i), api, dir, peers[i], peers[0], peers[1], peers[2])
		if err := os.WriteFile(dir+".conf", config, 0o600); err != nil {
			return err
		}
		if err := s.spawn(ctx, dir, program, "--config", dir+".conf"); err != nil {
			return err
		}
		apis[hostName(i)] = api
	}
	// The client is given only the bucket's leader, which spares NATS the forwarding.
	api := apis[hostName(0)]
	return until(ctx, 200*time.Millisecond, func() error {
		leader, err := s.connectNATS(ctx, api)
		if err == nil && apis[leader] != api {
			api, err = apis[leader], fmt.Errorf("the bucket's leader is %q", leader)
		}
		return err
	})
}

// connectNATS returns the name of the server that leads the bucket.
func (s *store) connectNATS(ctx context.Context, api string) (leader string, _ error) {
	if s.close != nil {
		_ = s.close() // It never fails.
	}
	conn, err := nats.Connect(api)
	if err != nil {
		return "", err
	}
	s.name, s.close = "NATS "+conn.ConnectedServerVersion(), func() error { conn.Close(); return nil }
	js, err := jetstream.New(conn)
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	bucket, err := js.CreateOrUpdateKeyValue(ctx, jetstream.KeyValueConfig{Bucket: "bench", Replicas: hostCount})
	if err != nil {
		return "", err
	}
	s.put = func(ctx context.Context, key, value []byte) error {
		_, err := bucket.Put(ctx, string(key), value)
		return err
	}
	s.get = func(ctx context.Context, key []byte) ([]byte, error) {
		entry, err := bucket.Get(ctx, string(key))
		if err != nil {
			return nil, err
		}
		return entry.Value(), nil
	}
	stream, err := js.Stream(ctx, "KV_bench")
	if err != nil {
		return "", err
	}
	if leader = stream.CachedInfo().Cluster.Leader; leader == "" {
		return "", jetstream.ErrNoStreamResponse
	}
	return leader, nil
}
