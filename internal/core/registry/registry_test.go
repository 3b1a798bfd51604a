package registry

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

var seeds = flag.Uint64("seeds", 20, "how many random histories to run")

const timeout = time.Second

var errLost = errors.New("the message was lost")

// A world is hosts whose calls are delayed and lost. Its seed decides the
// faults, but not the ballots or the order of goroutines.
type world struct {
	t       *testing.T
	running sync.WaitGroup
	// beforeCall, if set, sees the step of each request.
	beforeCall func(step uint32)

	mu    sync.Mutex
	rng   *rand.Rand
	nodes []*node // by ID, from 1
	// members are the hosts that belong. Each node hears of a change in its own time.
	members []shard.HostID
	loss    float64
	cluster uint64
	winners map[shard.ID]Claim
}

type node struct {
	id       shard.HostID
	fs       *memfs.FS
	known    []shard.HostID
	registry *Registry
	// ctx ends when the node crashes.
	ctx  context.Context
	stop context.CancelFunc
}

func withWorld(t *testing.T, seed uint64, founders int, test func(*world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, rng: rand.New(rand.NewPCG(seed, 0)), cluster: 1, winners: map[shard.ID]Claim{}}
		defer w.running.Wait()
		defer w.do(func() {
			for _, n := range w.nodes {
				n.stop()
			}
		})
		w.do(func() {
			for range founders {
				w.join()
			}
			for _, n := range w.nodes {
				n.known = w.members
				if err := n.registry.Found(w.members); err != nil {
					t.Error(err)
				}
			}
		})
		test(w)
	})
}

// do runs fn, and then waits until all that it began is at rest. The methods that
// change the world are called through it.
func (w *world) do(fn func()) {
	locked(w, func() bool { fn(); return true })
	synctest.Wait()
}

func locked[T any](w *world, fn func() T) T {
	w.mu.Lock()
	defer w.mu.Unlock()
	return fn()
}

func (w *world) join() {
	n := &node{id: shard.HostID(len(w.nodes) + 1), fs: memfs.New()}
	w.nodes, w.members = append(w.nodes, n), append(slices.Clip(w.members), n.id)
	n.known = w.members
	w.start(n)
}

func (w *world) start(n *node) {
	ctx, stop := context.WithCancel(context.Background())
	cluster := w.cluster
	r, err := Open(Config{
		Self: n.id, FS: n.fs, Dir: "/registry", Timeout: timeout,
		Cluster: func() uint64 { return cluster },
		Hosts:   func() []shard.HostID { return locked(w, func() []shard.HostID { return slices.Clone(n.known) }) },
		Live:    func(h shard.HostID) bool { return locked(w, func() bool { return w.nodes[h-1].ctx.Err() == nil }) },
		Call: func(call context.Context, to shard.HostID, request []byte) ([]byte, error) {
			return w.call(ctx, call, to, request)
		},
		Held:    func(context.Context, []shard.ID) (map[shard.ID]Claim, error) { return map[shard.ID]Claim{}, nil },
		AllHeld: func(context.Context) (map[shard.ID]Claim, error) { return map[shard.ID]Claim{}, nil },
		Fail:    func(err error) { w.t.Error(err) },
	})
	if err != nil {
		w.t.Fatal(err)
	}
	n.registry, n.ctx, n.stop = r, ctx, stop
	w.running.Go(func() {
		for maintain := r.Maintainer(); sleep(ctx, timeout); {
			maintain(ctx)
		}
	})
}

func (w *world) crash(n *node) {
	n.stop()
	n.fs = n.fs.Durable()
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// travel takes a message's time, and reports whether it arrives. The times are not
// round, so that nothing else happens at the moment of a crash.
func (w *world) travel() bool {
	w.mu.Lock()
	limit := timeout / 50
	if w.rng.Float64() < w.loss/2 {
		limit = 2 * timeout
	}
	delay, lost := time.Duration(w.rng.Int64N(int64(limit))), w.rng.Float64() < w.loss
	w.mu.Unlock()
	time.Sleep(delay)
	return !lost
}

// mute marks the context of a proposer that tells nobody what was chosen. Later ones
// then have only the acceptors' votes to go by.
type mute struct{}

// call delivers a request even after its caller has given up.
func (w *world) call(sender, call context.Context, to shard.HostID, request []byte) ([]byte, error) {
	var q wire.RegistryRequest
	if err := proto.Unmarshal(request, &q); err != nil {
		return nil, err
	}
	if w.beforeCall != nil {
		w.beforeCall(q.GetStep())
	}
	if sender.Err() != nil || q.GetStep() == stepMerge && call.Value(mute{}) != nil {
		return nil, errLost
	}
	replies := make(chan []byte, 1)
	w.running.Go(func() {
		defer close(replies)
		if !w.travel() {
			return
		}
		if n := locked(w, func() node { return *w.nodes[to-1] }); n.ctx.Err() == nil {
			if reply, err := n.registry.Serve(n.ctx, request); err == nil && n.ctx.Err() == nil && w.travel() {
				replies <- reply
			}
		}
	})
	select {
	case reply, ok := <-replies:
		if ok && sender.Err() == nil {
			return reply, nil
		}
	case <-call.Done():
	}
	return nil, errLost
}

// register proposes claims that nobody else does, and checks what is chosen.
func (w *world) register(n node, limit time.Duration, ids ...shard.ID) error {
	ctx, cancel := context.WithTimeout(context.WithValue(n.ctx, mute{}, true), limit)
	defer cancel()
	claims := map[shard.ID]Claim{}
	for _, id := range ids {
		claims[id] = Claim{Origin: Created, Voters: 1, Params: locked(w, w.rng.Uint64)}
	}
	outcome, err := n.registry.Register(ctx, claims)
	w.mu.Lock()
	defer w.mu.Unlock()
	for id, c := range outcome {
		if first, ok := w.winners[id]; ok && first != c || c.Origin != Created {
			w.t.Errorf("shard %d went to %+v, and then to %+v", id, first, c)
		}
		w.winners[id] = c
	}
	if err == nil && len(outcome) != len(claims) {
		w.t.Errorf("%d of %d IDs were decided", len(outcome), len(claims))
	}
	return err
}

// settled reports whether every member has taken its place among the acceptors.
func (w *world) settled() bool {
	return !slices.ContainsFunc(w.members, func(h shard.HostID) bool {
		r := w.nodes[h-1].registry
		r.mu.Lock()
		defer r.mu.Unlock()
		return !r.acceptors.are(w.members)
	})
}

// upset does one thing at random.
func (w *world) upset(step int) {
	n := w.nodes[w.members[w.rng.IntN(len(w.members))]-1]
	switch roll := w.rng.IntN(100); {
	case n.ctx.Err() != nil:
		if roll < 30 {
			w.start(n)
		}
	case roll < 4:
		w.crash(n)
	case roll < 7 && len(w.members) < 6:
		w.join()
	case roll < 20 && len(w.members) > 2 && w.settled():
		// One host at a time, since what an expelled majority alone knew is lost. It goes on running.
		w.members = slices.DeleteFunc(slices.Clone(w.members), func(h shard.HostID) bool { return h == n.id })
	case roll < 30:
		n := *n
		w.running.Go(func() { _ = n.registry.Update(n.ctx) })
	case roll < 55:
		for _, h := range w.members {
			if w.rng.IntN(4) > 0 {
				w.nodes[h-1].known = w.members
			}
		}
	default:
		// Some proposers give up between two rounds, and some come back to an old ID.
		n, limit := *n, time.Duration(w.rng.Int64N(int64(timeout)))>>w.rng.IntN(5)
		id := shard.ID(step/8 + 1)
		old := 1 + shard.ID(w.rng.Uint64N(uint64(id)))
		w.running.Go(func() { _ = w.register(n, limit, id, id+1, old) })
	}
}

func TestEachIDGoesToOneClaimWhateverHappens(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			withWorld(t, seed, 1+int(seed%5), func(w *world) {
				const steps = 240
				w.do(func() { w.loss = []float64{0.01, 0.1, 0.3}[seed%3] })
				for step := range steps {
					w.do(func() { w.upset(step) })
					time.Sleep(timeout / 100 << (seed % 4))
				}
				w.do(func() {
					w.loss = 0
					for _, h := range w.members {
						n := w.nodes[h-1]
						if n.known = w.members; n.ctx.Err() != nil {
							w.start(n)
						}
					}
				})
				// Once the faults end the hosts settle by themselves, and can then do without a minority.
				time.Sleep(40 * timeout)
				if !locked(w, w.settled) {
					w.t.Fatal("the acceptors are not the members")
				}
				w.do(func() {
					for _, h := range w.members[len(w.members)/2+1:] {
						w.crash(w.nodes[h-1])
					}
				})
				ids := locked(w, func() []shard.ID { return slices.Collect(maps.Keys(w.winners)) })
				for id := range shard.ID(steps/8 + 3) {
					ids = append(ids, id+1)
				}
				if err := w.register(*w.nodes[w.members[0]-1], 20*timeout, ids...); err != nil {
					w.t.Error(err)
				}
			})
		})
	}
}

func TestAHostThatDiesDuringAnUpdateCostsTheOthersNothing(t *testing.T) {
	withWorld(t, 0, 3, func(w *world) {
		var once sync.Once
		w.beforeCall = func(step uint32) {
			if step == stepSeal {
				once.Do(func() { locked(w, func() bool { w.crash(w.nodes[3]); return true }) })
			}
		}
		w.do(func() {
			w.join()
			for _, n := range w.nodes {
				n.known = w.members
			}
		})
		first := *w.nodes[0]
		if first.registry.Update(first.ctx) == nil {
			w.t.Fatal("the update did without a host")
		}
		if err := w.register(first, 5*timeout, 1); err != nil {
			w.t.Error(err)
		}
	})
}
