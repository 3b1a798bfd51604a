package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	etcd "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	kvclient "github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/transport/identity"
)

// A store is three server processes and the Go client that belongs to them.
type store struct {
	name string
	put  func(ctx context.Context, key, value []byte) error
	get  func(ctx context.Context, key []byte) ([]byte, error)
	// scan reads up to so many records from a key on, and returns the first one's value.
	scan      func(ctx context.Context, from []byte, limit int) ([]byte, error)
	watch     watchFunc
	close     func() error
	processes []*process
	// One of these is set, for the requests that the stores do not share.
	kv   *kvclient.Client
	etcd *etcd.Client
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
	etcdProgram := flags.String("etcd", "", etcdUsage)
	natsProgram := flags.String("nats", "", natsUsage)
	binary := flags.String("binary", "", binaryUsage)
	clients := positiveFlag(flags, "clients", 512, "`N` blocking clients")
	keys := positiveFlag(flags, "keys", 10000, "`N` keys, chosen at random")
	runs := positiveFlag(flags, "runs", 3, "take the median of `N` runs")
	duration := flags.Duration("duration", 2*time.Second, "how long each run measures")
	return func(ctx context.Context, e *env) error {
		stores, err := e.startStores(ctx, *binary,
			func(s *store) error { return s.startEtcd(ctx, e, *etcdProgram) },
			func(s *store) error { return s.startNATS(ctx, e, *natsProgram) })
		defer stopAll(stores)
		if err != nil {
			return err
		}
		l := blocking(*keys, *clients)
		l.bytes = 256
		return e.compareStores(ctx, stores, l, *runs, *duration)
	}
}

// startStores starts ours and then the peers. Even after an error, the caller must stop them.
func (e *env) startStores(ctx context.Context, binary string, peers ...func(*store) error) ([]*store, error) {
	program, err := e.daemon(ctx, binary)
	if err != nil {
		return nil, err
	}
	stores := []*store{{name: raftHost.name}}
	err = stores[0].startOurs(ctx, e, program)
	for i := 0; err == nil && !e.oursOnly && i < len(peers); i++ {
		stores = append(stores, new(store))
		err = peers[i](stores[i+1])
	}
	return stores, err
}

func stopAll(stores []*store) {
	for _, s := range stores {
		s.stop()
	}
}

// takeTurns runs a load on each store in turn, several times, and returns each one's median.
func (e *env) takeTurns(ctx context.Context, name string, stores []*store, l load, runs int, d time.Duration, newClient func(store int) client) ([]sample, error) {
	samples, medians := make([][]sample, len(stores)), make([]sample, len(stores))
	for range runs {
		for i, s := range stores {
			got, o, err := sampleLoad(ctx, l, func(int, bool) client { return newClient(i) }, d)
			if err := errors.Join(err, o.failure); err != nil {
				return nil, fmt.Errorf("%s: %w", s.name, err)
			}
			e.progress("%s, %s: %s", name, s.name, perSecond(got.rate))
			samples[i] = append(samples[i], got)
			medians[i] = median(samples[i])
		}
	}
	return medians, nil
}

func (t *table) addStores(name string, stores []*store, medians []sample) {
	for i, m := range medians {
		t.add(name, stores[i].name, perSecond(m.rate), millis(m.p50), millis(m.p99))
	}
}

func (e *env) compareStores(ctx context.Context, stores []*store, l load, runs int, d time.Duration) error {
	for _, s := range stores {
		if err := s.fill(ctx, l); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
	}
	t, card := table{{"request", "store", "rate", "p50", "p99"}}, newScorecard()
	for _, request := range []string{"put", "get"} {
		medians, err := e.takeTurns(ctx, request, stores, l, runs, d, func(i int) client {
			return &storeClient{store: stores[i], ctx: ctx, reads: request == "get"}
		})
		if err != nil {
			return err
		}
		if t.addStores(request, stores, medians); len(stores) > 1 {
			card.atLeast(request+", against etcd", medians[0].rate/medians[1].rate, 5)
			card.note(request+", against NATS", times(medians[0].rate/medians[2].rate))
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
	s.close, s.watch, s.kv = c.Close, watchOurs(c), c
	s.put = func(ctx context.Context, key, value []byte) error {
		_, err := c.Put(ctx, key, value)
		return err
	}
	s.get = func(ctx context.Context, key []byte) ([]byte, error) {
		entry, err := c.Get(ctx, key)
		return entry.Value, err
	}
	s.scan = func(ctx context.Context, from []byte, limit int) (first []byte, _ error) {
		for limit > 0 && len(from) > 0 {
			page, err := c.Scan(ctx, ops.Scan{From: from, Limit: limit})
			if err != nil {
				return nil, err
			}
			if first == nil && len(page.Entries) > 0 {
				first = page.Entries[0].Value
			}
			from, limit = page.Next, limit-len(page.Entries)
		}
		return first, nil
	}
	return nil
}

const etcdUsage = "run this etcd `PROGRAM`; by default it is built from the module that peers/go.mod names"

// startEtcd starts three members, from the given program or else from a new build.
func (s *store) startEtcd(ctx context.Context, e *env, given string) error {
	program, err := e.build(ctx, given, "etcd", "peers", "go.etcd.io/etcd/server/v3")
	if err != nil {
		return err
	}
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
	s.close, s.watch, s.etcd = c.Close, watchEtcd(c), c
	s.put = func(ctx context.Context, key, value []byte) error {
		_, err := c.Put(ctx, string(key), string(value))
		return err
	}
	first := func(r *etcd.GetResponse, err error) ([]byte, error) {
		if err != nil || len(r.Kvs) == 0 {
			return nil, err
		}
		return r.Kvs[0].Value, nil
	}
	s.get = func(ctx context.Context, key []byte) ([]byte, error) { return first(c.Get(ctx, string(key))) }
	s.scan = func(ctx context.Context, from []byte, limit int) ([]byte, error) {
		return first(c.Get(ctx, string(from), etcd.WithFromKey(), etcd.WithLimit(int64(limit))))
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
