package host_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

func TestEventsReportLeadersMembersAndSnapshots(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		f.write("a", 1)
		leaders := f.Host("c").Events(f.within(5 * time.Second))
		f.lead(1, "b")
		if !slices.ContainsFunc(slices.Collect(leaders), func(e host.Event) bool { return e.Kind == host.LeaderChanged && e.Leader == f.IDs("b")[0] }) {
			t.Error("c did not report the new leader")
		}
		snapshots, members, removals := f.Add("d").Events(f.ctx), f.Host("b").Events(f.ctx), f.Host("a").Events(f.ctx)
		f.ok(f.Host("a").Shard(1).Change(f.ctx, shard.Change{Voters: f.IDs("b", "c", "d")}))
		if e := f.first(snapshots, 1, host.SnapshotInstalled); e.Index == 0 {
			t.Errorf("got %+v", e)
		}
		f.first(removals, 1, host.ReplicaRemoved)
		var phases []shard.Phase
		for e := range members {
			if e.Kind == host.MembershipChanged {
				if phases = append(phases, e.Membership.Phase); e.Membership.Phase == shard.Stable && e.Membership.Committed {
					break
				}
			}
		}
		if phases = slices.Compact(phases); !slices.Equal(phases, []shard.Phase{shard.CatchUp, shard.Joint, shard.Stable}) {
			t.Errorf("the change went through %v", phases)
		}
	})
}

func TestSlowReaderOfEventsHoldsNothingUp(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		unread := f.Host("a").Events(f.ctx)
		specs := make([]host.Spec, 5000)
		for i := range specs {
			specs[i] = host.Spec{ID: shard.ID(i + 2), Kind: "journal", Voters: f.IDs("a")}
		}
		f.ok(f.Host("a").Create(f.ctx, specs...))
		time.Sleep(time.Minute)
		f.write("a", 1)
		f.first(unread, 0, host.EventsDropped)
	})
}

func TestLeadershipWithAnEndedContextLeavesTheHostWell(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		ended, cancel := context.WithCancel(f.ctx)
		cancel()
		for range 100 {
			if _, _, err := f.Host("b").Shard(1).Leadership(ended); !errors.Is(err, context.Canceled) {
				t.Fatalf("got %v", err)
			}
		}
		f.write("b", 1)
	})
}

func TestR16LeadershipEndsAndTokensOnlyRise(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		if _, _, err := f.Host("b").Shard(1).Leadership(f.within(5 * time.Second)); err == nil {
			t.Fatal("a follower was given leadership")
		}
		var highest uint64
		for _, depose := range []func(leader string){
			func(string) { f.lead(1, "b") },
			func(leader string) { f.Partition(leader) },
			f.Crash,
			func(string) {
				for _, name := range f.Names() {
					f.Crash(name)
				}
			},
			func(leader string) {
				f.Add("d")
				f.ok(f.Host(leader).Shard(1).Change(f.ctx, shard.Change{Voters: f.IDs("d")}))
			},
			func(leader string) { f.ok(f.Host(leader).Remove(f.ctx, 1)) },
		} {
			leader := f.Leader(1)
			lead, token, err := f.Host(leader).Shard(1).Leadership(f.ctx)
			if f.ok(err); token <= highest {
				t.Fatalf("token %d follows %d", token, highest)
			}
			highest = token
			depose(leader)
			time.Sleep(10 * time.Second)
			if lead.Err() == nil {
				t.Fatalf("%s still has the leadership of token %d", leader, token)
			}
			f.HealAll()
			for _, name := range f.Names() {
				if f.Host(name) == nil {
					f.Restart(name)
				}
			}
			time.Sleep(10 * time.Second)
		}
	})
}

// brittle is a journal whose Apply fails.
type brittle struct {
	shard.StateMachine
	fail func() error
}

func (b brittle) Apply([]shard.Command) error { return b.fail() }

func TestFaultInAStateMachineStopsThatReplicaAlone(t *testing.T) {
	for name, fail := range map[string]func() error{
		"error": func() error { return errors.New("broken on purpose") },
		"panic": func() error { panic("broken on purpose") },
	} {
		t.Run(name, func(t *testing.T) {
			mended := false
			config := hosttest.Config{Configure: func(c *host.Config) {
				broken := c.Name == "a" && !mended
				c.Machines = map[string]shard.Factory{"journal": func(info shard.Info) (shard.StateMachine, error) {
					m, err := journalKind.Open(info)
					if broken && info.ID == 1 {
						m = brittle{m, fail}
					}
					return m, err
				}}
			}}
			withJournal(t, config, func(t *testing.T, f apiFixture) {
				f.create(2, "journal")
				events := f.Host("a").Events(f.ctx)
				f.write("a", 1)
				if e := f.first(events, 1, host.ReplicaFailed); !strings.Contains(e.Err.Error(), "broken on purpose") {
					t.Errorf("the event has %v", e.Err)
				}
				f.write("a", 2)
				f.expect("a", 1, 2)
				_, err := host.Bind(journalKind, f.Host("a").Shard(2)).Write(f.ctx, 1)
				f.ok(err)
				replicas, err := f.Host("a").Replicas(f.ctx)
				if f.ok(err); !strings.Contains(replicas[0].Failure, "broken on purpose") || replicas[1].Failure != "" || f.Leader(2) != "a" {
					t.Errorf("the replicas are %+v", replicas)
				}
				mended = true
				f.Restart("a")
				f.lead(1, "a")
				f.expect("a", 1, 2)
			})
		})
	}
}

type greeting struct{ Text string }

func (g *greeting) Init(info shard.Info) { g.Text = string(info.Params) }

func (g *greeting) Apply(more string, _ shard.Stamp) (string, error) {
	g.Text += more
	return g.Text, nil
}

func (g *greeting) Query(struct{}) (string, error) { return g.Text, nil }

func TestKindsShareAHostAndShardsAreCreatedAndRemoved(t *testing.T) {
	kind := shard.InMemory("greeting", &greeting{})
	withJournal(t, hosttest.Config{Machines: map[string]shard.Factory{"greeting": kind.Open}}, func(t *testing.T, f apiFixture) {
		spec := host.Spec{ID: 2, Kind: "greeting", Params: []byte("hello")}
		for i, name := range f.Names() {
			f.ok(f.Host(name).Create(f.ctx, spec))
			if got, err := host.Bind(kind, f.Host(name).Shard(2)).Write(f.ctx, "!"); err != nil || got != "hello"+strings.Repeat("!", i+1) {
				t.Fatalf("after Create on %s, a write gave %q, %v", name, got, err)
			}
			f.write(name, i)
		}
		for _, bad := range []host.Spec{{Kind: "journal"}, {ID: 3, Kind: "unheard of"}, {ID: 3, Kind: "journal", Voters: []shard.HostID{7}}} {
			if err := f.Host("a").Create(f.within(time.Minute), bad); err == nil {
				t.Errorf("%+v was created", bad)
			}
		}

		f.Crash("c")
		f.ok(f.Host("b").Remove(f.ctx, 2))
		f.Restart("c")
		time.Sleep(time.Minute)
		synctest.Wait()
		for _, name := range f.Names() {
			replicas, err := f.Host(name).Replicas(f.ctx)
			if f.ok(err); len(replicas) != 1 || replicas[0].ID != 1 {
				t.Errorf("%s holds %+v", name, replicas)
			}
		}
		_, err := host.Bind(kind, f.Host("c").Shard(2)).Write(f.within(5*time.Second), "?")
		f.fails(err, shard.ErrNotFound, false)
		f.expect("c", 0, 1, 2)
	})
}

func TestAHostThatIsCutOffDoesNotClaimToHaveRemovedAShard(t *testing.T) {
	withJournal(t, hosttest.Config{Hosts: []string{"a", "b", "c", "d"}}, func(t *testing.T, f apiFixture) {
		f.Partition("d")
		if err := f.Host("d").Remove(f.within(10*time.Second), 1); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("with no member in reach, Remove gave %v", err)
		}
		f.HealAll()
		f.ok(f.Host("d").Remove(f.ctx, 1))
		_, err := f.journal("a").Write(f.ctx, 1)
		f.fails(err, shard.ErrNotFound, false)
	})
}
