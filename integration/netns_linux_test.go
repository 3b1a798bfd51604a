package integration

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/internal/testing/harness/netns"
)

// A faultyCluster is hosts a, b and c under load, each on a machine of its own.
type faultyCluster struct {
	*harness.Cluster
	t       *testing.T
	network *netns.Network
	load    *harness.Counters
	rounds  int
}

func TestHostsKeepServingThroughNetworkFaults(t *testing.T) {
	t.Parallel()
	harness.EachTransport(t, func(t *testing.T, transport string) {
		f := &faultyCluster{Cluster: harness.New(t, transport, "--shards", "6"), t: t}
		f.network = f.Isolate("a", "b", "c")
		f.Found("a", "b", "c")
		a, b, c := f.network.Machines[0], f.network.Machines[1], f.network.Machines[2]
		kv := f.Client()
		f.load = harness.StartCounters(t, kv, 24, 8)

		f.awaitLeaders("a", "b", "c")
		f.must(f.network.Lose(2))
		f.awaitDrops("2% loss", 20, a, b, c)
		f.requireService("a", "b", "c")

		// Hosts a and b each lead shards that the other can reach only through c.
		f.must(f.network.Lose(0))
		f.awaitLeaders("a", "b")
		f.cutOff([]string{"a", "b"}, func() error { return errors.Join(a.Drop(100, b), b.Drop(100, a)) })
		f.requireService("a", "b", "c")
		f.awaitDrops("a and b parted", 1, a, b)

		// Host c loses its quorum, while the others still get what it sends.
		f.must(f.network.Lose(0))
		f.awaitLeaders("c")
		f.cutOff([]string{"c"}, func() error { return errors.Join(c.Drop(100, a, b), a.Drop(0, c)) })
		f.requireService("a", "b")
		f.awaitDrops("c deaf", 1, c)
		if counts, err := a.Counts(); err != nil || counts.Passed == 0 || counts.Dropped > 0 {
			t.Errorf("the packets from c to a: %+v, %v", counts, err)
		}

		f.must(f.network.Lose(0))
		f.requireService("a", "b", "c")
		f.load.Stop()
		f.load.Check(t.Context(), kv)
		f.Must("verify")
	})
}

func (f *faultyCluster) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

// awaitLeaders waits until each host leads a shard, for the next fault to hit.
func (f *faultyCluster) awaitLeaders(names ...string) {
	f.t.Helper()
	harness.Eventually(f.t, func() error {
		shards := f.Shards()
		for _, name := range names {
			if !slices.ContainsFunc(shards, func(s harness.Shard) bool { return s.Leader == name }) {
				return fmt.Errorf("host %s leads no shard", name)
			}
		}
		return nil
	})
}

// cutOff starts a fault, and waits until each of the hosts has missed a peer.
func (f *faultyCluster) cutOff(names []string, fault func() error) {
	f.t.Helper()
	silences := func(name string) int { return strings.Count(f.Host(name).Output(), "peer has fallen silent") }
	before := map[string]int{}
	for _, name := range names {
		before[name] = silences(name)
	}
	f.must(fault())
	harness.Eventually(f.t, func() error {
		for _, name := range names {
			if silences(name) == before[name] {
				return fmt.Errorf("host %s misses no peer", name)
			}
		}
		return nil
	})
}

// awaitDrops waits until each machine has dropped so many packets.
func (f *faultyCluster) awaitDrops(fault string, packets int, machines ...*netns.Machine) {
	f.t.Helper()
	for _, m := range machines {
		harness.Eventually(f.t, func() error {
			counts, err := m.Counts()
			f.must(err)
			if counts.Dropped < packets {
				return fmt.Errorf("%s: the packets to %s: %+v", fault, m.IP, counts)
			}
			f.t.Logf("%s: the packets to %s: %+v", fault, m.IP, counts)
			return nil
		})
	}
}

// requireService requires that the Go client's load goes on in every shard, and
// that a client which knows only one of the named hosts is served as well. What
// is written through one of them must be read through the next.
func (f *faultyCluster) requireService(names ...string) {
	f.t.Helper()
	f.load.AwaitProgress(5)
	f.rounds++
	ctx, cancel := context.WithTimeout(f.t.Context(), harness.Patience)
	defer cancel()
	var clients errgroup.Group
	for i, name := range names {
		writer, reader := f.Host(name), f.Host(names[(i+1)%len(names)])
		for n := range len(f.load.Acked()) {
			// The tag puts the key beside a counter, and those cover the shards.
			key := fmt.Appendf(nil, "{%s}%s", harness.CounterKey(n), name)
			value := fmt.Append(nil, "round ", f.rounds)
			clients.Go(func() error {
				if _, err := callOneHost(ctx, writer, "Put", keyValue{key, value}); err != nil {
					return err
				}
				got, err := callOneHost(ctx, reader, "Get", keyValue{Key: key})
				if err == nil && !bytes.Equal(got.Value, value) {
					err = fmt.Errorf("host %s read %q from %s after %q was written", reader.Name, got.Value, key, value)
				}
				return err
			})
		}
	}
	f.must(clients.Wait())
}

type keyValue struct {
	Key   []byte `json:"key"`
	Value []byte `json:"value,omitempty"`
}

// callOneHost makes one attempt over HTTP. The Go client would go elsewhere.
func callOneHost(ctx context.Context, h *harness.Host, method string, request keyValue) (reply keyValue, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return reply, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+h.API+"/rafthost.v1.KVService/"+method, bytes.NewReader(body))
	if err != nil {
		return reply, err
	}
	req.Header.Set("Content-Type", "application/json")
	req.Close = true
	res, err := http.DefaultClient.Do(req)
	if err != nil {
		return reply, err
	}
	defer res.Body.Close()
	if body, err = io.ReadAll(res.Body); err != nil {
		return reply, err
	}
	if res.StatusCode != http.StatusOK {
		return reply, fmt.Errorf("%s of %s through host %s: %s: %s", method, request.Key, h.Name, res.Status, body)
	}
	err = json.Unmarshal(body, &reply)
	return reply, err
}
