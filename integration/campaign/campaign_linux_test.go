package campaign

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/internal/testing/harness/netns"
	"github.com/rafthost/raft-host/internal/testing/txncheck"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

var (
	allFaults = []string{kill, pause, partition, longLink, loss, move, split, drain, upgrade}

	length    = flag.Duration("campaign", 0, "run the campaign, with so long of faults on each transport")
	maxRound  = flag.Duration("round", 3*time.Minute, "how long one cluster is used")
	firstSeed = flag.Uint64("seed", 0, "seed of the first round; 0 picks one")
	faultList = flag.String("faults", strings.Join(allFaults, ","), "the kinds of fault")

	hostNames = []string{"a", "b", "c", "d", "e"}
)

func TestMain(m *testing.M) {
	if flag.Parse(); *length > 0 {
		os.Exit(harness.Main(m))
	}
	os.Exit(m.Run())
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func skipUnlessAsked(t *testing.T) {
	if *length <= 0 {
		t.Skip("give -campaign 1m to run it")
	}
}

func TestCampaign(t *testing.T) {
	skipUnlessAsked(t)
	faults := strings.Split(*faultList, ",")
	for _, kind := range faults {
		if !slices.Contains(allFaults, kind) {
			t.Fatalf("-faults: %q is not one of %v", kind, allFaults)
		}
	}
	if needsNetwork(faults) {
		network, err := netns.New(1)
		if err != nil {
			t.Fatalf("%v\nTo run without faults of the network, give -faults kill,pause,loss,move,split,drain,upgrade", err)
		}
		network.Close()
	}
	harness.EachTransport(t, func(t *testing.T, transport string) {
		seed, total := *firstSeed, tally{}
		if seed == 0 {
			seed = 1 + rand.Uint64N(1e9)
		}
		rounds := (*length-1) / *maxRound + 1
		for i := range uint64(rounds) {
			t.Run(fmt.Sprint("seed=", seed+i), func(t *testing.T) {
				faults := faults
				// The other rounds found their clusters at today's level.
				if i%2 == 1 {
					faults = slices.DeleteFunc(slices.Clone(faults), func(kind string) bool { return kind == upgrade })
				}
				r := newRound(t, transport, seed+i, faults)
				defer func() {
					for what, n := range r.tally {
						total[what] += n
					}
				}()
				checkWatchers := r.play(*length / rounds)
				// Each check gives its verdict, since one tells what another's failure means.
				if err := errors.Join(r.check(r.evidence, harness.Patience), r.checkTransactions(), r.tally.enough(faults, *length/rounds)); err != nil {
					t.Error(err)
				} else {
					t.Log("the history is linearizable, and the transactions are strictly serializable")
				}
				checkWatchers()
				t.Log(r.tally)
			})
		}
		t.Logf("%v in all: %v", *length, total)
	})
}

// A follower learns of a commit after the client does, so this needs no fault.
func TestCampaignFailsOnStaleReads(t *testing.T) {
	skipUnlessAsked(t)
	r := newRound(t, "tcp", 1, nil)
	r.consistency = ops.Stale
	checkWatchers := r.play(5 * time.Second)
	checkWatchers()
	err := r.check(r.evidence, harness.Patience)
	if !errors.Is(err, errNotLinearizable) {
		t.Fatalf("after %v, the verdict is %v", r.tally, err)
	}
	if err := r.checkTransactions(); !errors.Is(err, errNotSerializable) {
		t.Errorf("after %v, the verdict on the transactions is %v", r.tally, err)
	}
	if page, err := os.ReadFile(filepath.Join(r.evidence, drawing)); !bytes.Contains(page, []byte("read key/")) {
		t.Errorf("the drawing shows no read: %v", err)
	}
}

// A round is one cluster from its founding to its verdict.
type round struct {
	*workload
	faults  []string
	cluster *harness.Cluster
	network *netns.Network // nil without faults of the network
	// evidence is a directory that outlasts a failure.
	evidence string
	runs     map[string][]*harness.Process // by host
	serial   txncheck.History
}

func newRound(t *testing.T, transport string, seed uint64, faults []string) *round {
	r := &round{
		workload: &workload{history: newHistory(), t: t, seed: seed, prefix: watchedPrefix},
		faults:   faults,
		runs:     map[string][]*harness.Process{},
		// The log is collected often, and a snapshot lasts long enough to be hit.
		cluster: harness.New(t, transport, "--shards", "4", "--election-timeout", "500ms", "--raft-log-mib", "1", "--snapshot-rate-mib", "1"),
	}
	var err error
	r.evidence, err = os.MkdirTemp("", "raft-host-campaign-") //nolint:usetesting // it may outlast the test
	must(t, err)
	t.Cleanup(r.keepEvidence)
	if needsNetwork(faults) {
		r.network = r.cluster.Isolate(hostNames...)
	}
	if slices.Contains(faults, upgrade) {
		r.useRelease()
	}
	r.cluster.Found(hostNames...)
	for _, h := range r.cluster.Hosts {
		r.runs[h.Name] = append(r.runs[h.Name], h.Process)
	}
	return r
}

func (r *round) spawn(h *harness.Host) {
	h.Spawn()
	r.runs[h.Name] = append(r.runs[h.Name], h.Process)
}

func (r *round) requireRunning(h *harness.Host) {
	if !h.Running() {
		r.t.Fatalf("host %s ended by itself, with status %d", h.Name, h.Wait())
	}
}

// play runs the clients among faults, and then requires a full recovery. The watchers go on until
// they are checked.
func (r *round) play(length time.Duration) (checkWatchers func()) {
	kv := r.cluster.Client()
	r.eachBallast(func(ctx context.Context, key, value []byte) error {
		_, err := kv.Put(ctx, key, value)
		return err
	})
	doors := []door{kv.Do, kv.Do, kv.Do, kv.Do, r.cluster.Client().Do, r.cluster.Client().Do}
	for _, h := range r.cluster.Hosts {
		doors = append(doors, oneHost(r.t, h), oneHost(r.t, h))
	}
	if slices.Contains(r.faults, upgrade) {
		r.upgrade(doors, length/upgradeShare)
		length -= length / upgradeShare
	}
	checkWatchers = r.startWatchers()

	var clients, changes sync.WaitGroup
	serving, stopServing := context.WithCancel(r.t.Context())
	faulting, stopFaulting := context.WithTimeout(serving, length)
	defer stopFaulting()
	r.t.Cleanup(func() { stopServing(); changes.Wait(); clients.Wait() })
	for i, via := range doors {
		clients.Go(func() { r.run(serving, i, via) })
	}
	// The Go client, and each host alone.
	for i := len(doors) - 1; i >= 0; i -= 2 {
		clients.Go(func() { r.transact(serving, i, doors[i]) })
	}
	clients.Go(func() { r.export(serving) })
	for i, o := range operators {
		if slices.Contains(r.faults, o.kind) {
			changes.Go(func() { o.run(faulting, r, rand.New(rand.NewPCG(r.seed, uint64(100+i)))) })
		}
	}
	n := &nemesis{round: r, random: rand.New(rand.NewPCG(r.seed, 200))}
	if slices.Contains(r.faults, loss) {
		n.lossDue = time.Now().Add(n.upTo(length / 2))
	}
	n.run(faulting)
	stopFaulting()
	changes.Wait()
	stopServing()
	clients.Wait()
	r.requireRecovery(r.cluster.Client(), len(doors))
	return checkWatchers
}

// eachBallast visits values that never change. They make the first shards too
// large for a snapshot to fit in a frame.
func (r *round) eachBallast(visit func(ctx context.Context, key, value []byte) error) {
	var g errgroup.Group
	for i := range 256 {
		value := make([]byte, 8<<10)
		_, _ = rand.NewChaCha8([32]byte{byte(i)}).Read(value) // it never fails
		g.Go(func() error { return visit(r.t.Context(), fmt.Append(nil, "ballast/", i), value) })
	}
	must(r.t, g.Wait())
}

// requireRecovery also adds a last read of every key to the history, so that the
// loss of a write is noticed however long ago it was made.
func (r *round) requireRecovery(kv *client.Client, reader int) {
	for _, key := range r.keys() {
		if _, err := r.do(reader, kv.Do, request{verb: read, key: key}, harness.Patience); err != nil {
			r.t.Fatalf("after the faults, reading %s: %v", key, err)
		}
	}
	r.eachBallast(func(ctx context.Context, key, value []byte) error {
		if entry, err := kv.Get(ctx, key); err != nil || !bytes.Equal(entry.Value, value) {
			return errors.Join(fmt.Errorf("%s does not read back", key), err)
		}
		return nil
	})
	harness.Eventually(r.t, r.settled)
	for _, h := range r.cluster.Hosts {
		via := oneHost(r.t, h)
		for i := range liveKeys {
			if _, err := r.do(reader, via, request{verb: increment, key: r.key(i).name, n: 1}, harness.Patience); err != nil {
				r.t.Errorf("after the faults, writing through host %s: %v", h.Name, err)
			}
		}
		for _, run := range r.runs[h.Name] {
			for line := range strings.Lines(run.Output()) {
				if strings.Contains(line, `"level":"ERROR"`) {
					r.t.Errorf("host %s logged %s", h.Name, line)
				}
			}
		}
	}
}

// settled requires that every change has ended, that the shards cover each slot
// once, and that their replicas agree.
func (r *round) settled() error {
	for _, h := range r.cluster.Hosts {
		r.requireRunning(h)
	}
	time.Sleep(500 * time.Millisecond) // each look costs processes
	next := 0
	for _, s := range r.shards() {
		if s.Slots[0] != next || !s.Quorum || s.Phase != "stable" {
			return fmt.Errorf("after the faults, slot %d is followed by %+v", next-1, s)
		}
		next = s.Slots[1] + 1
	}
	if next != ops.Slots {
		return fmt.Errorf("after the faults, no shard has slot %d", next)
	}
	// A replica can go unchecked because the balancer has just moved it.
	result := r.cluster.Run("verify", "--timeout", "20s")
	if strings.Contains(result.Stdout, "differs") {
		r.t.Fatalf("verify: %v", result)
	} else if result.Status != 0 {
		return fmt.Errorf("verify: %v", result)
	}
	return nil
}

func (r *round) keepEvidence() {
	if !r.t.Failed() {
		must(r.t, os.RemoveAll(r.evidence))
		return
	}
	files := map[string]string{"faults.txt": r.journal()}
	for name, runs := range r.runs {
		for _, run := range runs {
			files[name+".log"] += run.Output()
		}
	}
	for name, text := range files {
		must(r.t, os.WriteFile(filepath.Join(r.evidence, name), []byte(text), 0o600))
	}
	r.t.Logf("%v\nThe faults and the hosts' logs are in %s. For the same faults again, give -seed %d.", r.tally, r.evidence, r.seed)
}
