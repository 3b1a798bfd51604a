package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	etcd "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	kvclient "github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/transport/identity"
)

// A store is three server processes and the Go client that belongs to them.
type store struct {
	name      string
	put       func(ctx context.Context, key, value []byte) error
	get       func(ctx context.Context, key []byte) ([]byte, error)
	close     func() error
	processes []*process
	// variables are added to the processes' environment.
	variables []string
}

func (s *store) stop() {
	if s.close != nil {
		_ = s.close() // The servers are killed next, so nothing depends on it.
	}
	for _, p := range s.processes {
		p.kill()
	}
}

func (s *store) spawn(ctx context.Context, dir, program string, args ...string) error {
	p := prepare(ctx, program, args...)
	p.Env = append(p.Environ(), s.variables...)
	err := p.startLogging(dir + ".log")
	if err == nil {
		s.processes = append(s.processes, p)
	}
	return err
}

func (s *store) awaitOutput(ctx context.Context, text string) error {
	for _, p := range s.processes {
		if err := p.awaitOutput(ctx, text); err != nil {
			return err
		}
	}
	return nil
}

func storeCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	etcdProgram := flags.String("etcd", "etcd", "the etcd `PROGRAM`")
	binary := flags.String("binary", "", binaryUsage)
	clients := positiveFlag(flags, "clients", 512, "`N` blocking clients")
	keys := positiveFlag(flags, "keys", 10000, "`N` keys, chosen at random")
	runs := positiveFlag(flags, "runs", 3, "take the median of `N` runs")
	duration := flags.Duration("duration", 2*time.Second, "how long each run measures")
	return func(ctx context.Context, e *env) error {
		if _, err := exec.LookPath(*etcdProgram); err != nil && !e.oursOnly {
			return fmt.Errorf("%w: install etcd, or give --etcd or --ours", err)
		}
		program, err := e.daemon(ctx, *binary)
		if err != nil {
			return err
		}
		stores := []*store{{name: raftHost.name}}
		defer stores[0].stop()
		if err := stores[0].startOurs(ctx, e, program); err != nil {
			return err
		}
		if !e.oursOnly {
			stores = append(stores, new(store))
			defer stores[1].stop()
			if err := stores[1].startEtcd(ctx, e, *etcdProgram); err != nil {
				return err
			}
		}
		l := blocking(*keys, *clients)
		l.bytes = 256
		return e.compareStores(ctx, stores, l, *runs, *duration)
	}
}

func (e *env) compareStores(ctx context.Context, stores []*store, l load, runs int, d time.Duration) error {
	for _, s := range stores {
		if err := s.fill(ctx, l); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
	}
	t, card := table{{"request", "store", "rate", "p50", "p99"}}, newScorecard()
	for _, request := range []string{"put", "linearizable get"} {
		l.reads = request != "put"
		samples := make([][]sample, len(stores))
		for range runs {
			for i, s := range stores {
				got, o, err := sampleLoad(ctx, l, func(_ int, reads bool) client { return &storeClient{s, ctx, reads, nil, nil} }, d)
				if err := errors.Join(err, o.failure); err != nil {
					return fmt.Errorf("%s: %w", s.name, err)
				}
				e.progress("%s, %s: %s", request, s.name, perSecond(got.rate))
				samples[i] = append(samples[i], got)
			}
		}
		for i, s := range stores {
			m := median(samples[i])
			t.add(request, s.name, perSecond(m.rate), millis(m.p50), millis(m.p99))
		}
		if len(stores) > 1 {
			card.atLeast(request+", against etcd", median(samples[0]).rate/median(samples[1]).rate, 5)
		}
	}
	if len(stores) == 1 {
		return errors.Join(t.print(e.out), e.profileMemory())
	}
	return card.printAfter(e.out, t)
}

// fill gives every key a value.
func (s *store) fill(ctx context.Context, l load) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var g errgroup.Group
	g.SetLimit(l.clients)
	for key := range l.groups {
		g.Go(func() error { return (&storeClient{store: s, ctx: ctx}).submit(0, key, payload(l.bytes)) })
	}
	return g.Wait()
}

// A storeClient blocks in submit. Its groups are keys, and every value starts with its key.
type storeClient struct {
	store      *store
	ctx        context.Context
	reads      bool
	key, value []byte
}

func (c *storeClient) submit(_, key int, payload []byte) error {
	c.key = fmt.Appendf(c.key[:0], "key-%08d", key)
	if !c.reads {
		c.value = append(c.value[:0], payload...)
		copy(c.value, c.key)
		return c.store.put(c.ctx, c.key, c.value)
	}
	value, err := c.store.get(c.ctx, c.key)
	if err == nil && (len(value) != len(payload) || !bytes.HasPrefix(value, c.key)) {
		err = fmt.Errorf("%s has a value that was never put there", c.key)
	}
	return err
}

func (*storeClient) wait(int) error { return nil }

// memberList joins NAME=ADDR for each host, with a prefix before each address.
func memberList(prefix string, addrs []string) string {
	var members []string
	for i, addr := range addrs {
		members = append(members, hostName(i)+"="+prefix+addr)
	}
	return strings.Join(members, ",")
}

// startHosts founds a cluster, and returns its addresses for each kind of client.
func (s *store) startHosts(ctx context.Context, e *env, program string, flags ...string) (apis, redis []string, err error) {
	addrs, err := freeAddrs(3 * hostCount)
	keyFile := filepath.Join(e.dir, "cluster.key")
	if err := errors.Join(err, identity.CreateKeyFile(keyFile)); err != nil {
		return nil, nil, err
	}
	peers, apis, redis := addrs[:hostCount], addrs[hostCount:2*hostCount], addrs[2*hostCount:]
	for i := range hostCount {
		dir := filepath.Join(e.dir, hostName(i))
		err := s.spawn(ctx, dir, program, append([]string{
			"serve", "--name", hostName(i), "--dir", dir, "--key-file", keyFile, "--log-json",
			"--listen", peers[i], "--api", apis[i], "--redis", redis[i], "--bootstrap", memberList("", peers), "--transport", e.transport,
		}, flags...)...)
		if err != nil {
			return nil, nil, err
		}
	}
	return apis, redis, s.awaitOutput(ctx, `"msg":"ready"`)
}

func (s *store) startOurs(ctx context.Context, e *env, program string) error {
	apis, _, err := s.startHosts(ctx, e, program)
	if err != nil {
		return err
	}
	c, err := kvclient.New(kvclient.Config{Endpoints: apis})
	if err != nil {
		return err
	}
	s.close = c.Close
	s.put = func(ctx context.Context, key, value []byte) error {
		_, err := c.Put(ctx, key, value)
		return err
	}
	s.get = func(ctx context.Context, key []byte) ([]byte, error) {
		entry, err := c.Get(ctx, key)
		return entry.Value, err
	}
	return nil
}

func (s *store) startEtcd(ctx context.Context, e *env, program string) error {
	addrs, err := freeAddrs(2 * hostCount)
	if err != nil {
		return err
	}
	peers, apis := addrs[:hostCount], addrs[hostCount:]
	for i := range hostCount {
		dir, peer, api := filepath.Join(e.dir, "etcd-"+hostName(i)), "http://"+peers[i], "http://"+apis[i]
		err := s.spawn(ctx, dir, program, "--name", hostName(i), "--data-dir", dir, "--initial-cluster", memberList("http://", peers),
			"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--listen-client-urls", api, "--advertise-client-urls", api,
			"--logger", "zap", "--log-level", "error")
		if err != nil {
			return err
		}
	}
	c, err := etcd.New(etcd.Config{Endpoints: slices.Clone(apis), Logger: zap.NewNop()})
	if err != nil {
		return err
	}
	s.close = c.Close
	s.put = func(ctx context.Context, key, value []byte) error {
		_, err := c.Put(ctx, string(key), string(value))
		return err
	}
	s.get = func(ctx context.Context, key []byte) ([]byte, error) {
		r, err := c.Get(ctx, string(key))
		if err != nil || len(r.Kvs) == 0 {
			return nil, err
		}
		return r.Kvs[0].Value, nil
	}
	// The client is given only the leader, which spares etcd the forwarding.
	return until(ctx, 100*time.Millisecond, func() error {
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		for _, api := range apis {
			status, err := c.Status(ctx, api)
			if err != nil {
				return fmt.Errorf("etcd: %w", err)
			}
			if status.Leader == status.Header.MemberId {
				s.name = "etcd " + status.Version
				c.SetEndpoints(api)
				return nil
			}
		}
		return errors.New("etcd has no leader")
	})
}
