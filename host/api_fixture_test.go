package host_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

// A journal keeps every number that it is sent, so that a test sees order and repeats.
type journal struct{ Numbers []int }

const errNegative = shard.Rejection("negative")

func (j *journal) Apply(n int, _ shard.Stamp) (length int, _ error) {
	if n < 0 {
		return 0, errNegative
	}
	j.Numbers = append(j.Numbers, n)
	return len(j.Numbers), nil
}

func (j *journal) Query(struct{}) ([]int, error) { return j.Numbers, nil }

var journalKind = shard.InMemory("journal", &journal{})

// An apiFixture is a cluster with a journal as shard 1, on a, b and c, led by a.
type apiFixture struct {
	*hosttest.Cluster
	t   *testing.T
	ctx context.Context
}

// withJournal runs a test in a bubble, which fails it if any goroutine is left over.
func withJournal(t *testing.T, config hosttest.Config, test func(*testing.T, apiFixture)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
		defer cancel()
		if config.Machines == nil {
			config.Machines = map[string]shard.Factory{}
		}
		config.Machines["journal"] = journalKind.Open
		f := apiFixture{hosttest.New(t, config), t, ctx}
		f.create(1, "journal")
		test(t, f)
	})
}

func (f apiFixture) ok(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f apiFixture) create(id shard.ID, kind string) {
	f.t.Helper()
	f.ok(f.Host("a").Create(f.ctx, host.Spec{ID: id, Kind: kind, Voters: f.IDs("a", "b", "c")}))
	f.lead(id, "a")
	// The first leader may not have heard yet that it is deposed.
	for _, name := range []string{"b", "c"} {
		for leads := true; leads; {
			replicas, err := f.Host(name).Replicas(f.ctx)
			f.ok(err)
			if leads = slices.ContainsFunc(replicas, func(r shard.Status) bool { return r.ID == id && r.Leader == r.Host }); leads {
				time.Sleep(time.Millisecond)
			}
		}
	}
}

func (f apiFixture) lead(id shard.ID, name string) {
	f.t.Helper()
	f.ok(f.Host(name).Shard(id).TransferLeadership(f.ctx, f.IDs(name)[0]))
}

func (f apiFixture) within(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(f.ctx, d)
	f.t.Cleanup(cancel)
	return ctx
}

func (f apiFixture) journal(name string) host.Typed[int, int, struct{}, []int] {
	return host.Bind(journalKind, f.Host(name).Shard(1))
}

func (f apiFixture) write(name string, n int) {
	f.t.Helper()
	_, err := f.journal(name).Write(f.ctx, n)
	f.ok(err)
}

func (f apiFixture) expect(name string, want ...int) {
	f.t.Helper()
	got, err := f.journal(name).Read(f.ctx, struct{}{})
	if f.ok(err); !slices.Equal(got, want) {
		f.t.Fatalf("%s reads %v, want %v", name, got, want)
	}
}

// fails checks an error's cause, and whether it says that the write may have happened.
func (f apiFixture) fails(err, cause error, mayHaveHappened bool) {
	f.t.Helper()
	if !errors.Is(err, cause) || errors.Is(err, shard.ErrOutcomeUnknown) != mayHaveHappened {
		f.t.Fatalf("got %v, want %v with an unknown outcome: %v", err, cause, mayHaveHappened)
	}
}

// first returns the first event of a kind for a shard.
func (f apiFixture) first(events func(func(host.Event) bool), id shard.ID, kind host.EventKind) host.Event {
	f.t.Helper()
	for e := range events {
		if e.Shard == id && e.Kind == kind {
			return e
		}
	}
	f.t.Fatalf("there was no event of kind %d for shard %d", kind, id)
	return host.Event{}
}
