package cluster_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/shard"
)

// balanced waits until nothing is planned, and returns each shard's voters as sorted letters.
func (f *fleet) balanced(via rune, and func(voters []string) bool) (voters []string) {
	f.Helper()
	f.until("the cluster is balanced", func() bool {
		steps, err := f.hosts[via].Plan(f.ctx)
		f.ok(err)
		voters = nil
		for _, s := range f.shards(via) {
			if m := s.Status.Membership; !s.HasQuorum() || m.Phase != shard.Stable || !m.Committed {
				return false
			}
			voters = append(voters, f.letters(s.Status.Membership.Voters))
		}
		return len(steps) == 0 && and(voters)
	})
	return voters
}

func (f *fleet) letters(ids []shard.HostID) string {
	var names []rune
	for name, c := range f.hosts {
		if slices.Contains(ids, c.Host().ID()) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return string(names)
}

func holds(host string, n int) func([]string) bool {
	return func(voters []string) bool { return strings.Count(strings.Join(voters, ""), host) == n }
}

func TestADeadHostIsReplacedWithinItsZone(t *testing.T) {
	t.Parallel()
	f := newFleet(t)
	f.tune = func(cfg *cluster.Config) {
		cfg.ReplaceAfter = time.Second
		cfg.Host.Labels = map[string]string{cluster.ZoneLabel: fmt.Sprint(cfg.Host.Name[0] % 3)}
	}
	f.start("abcdef").count('a', 1)
	f.balanced('a', func(voters []string) bool {
		return !slices.ContainsFunc([]string{"d", "e", "f"}, func(h string) bool { return holds(h, 0)(voters) })
	})
	f.stop("b")
	for _, voters := range f.balanced('a', holds("b", 0)) {
		if !strings.ContainsAny(voters, "ad") || !strings.Contains(voters, "e") || !strings.ContainsAny(voters, "cf") || len(voters) != 3 {
			t.Errorf("a shard is on %s", voters)
		}
	}
	f.count('a', 2)
}

func TestWhatAnOperatorPlacedStays(t *testing.T) {
	t.Parallel()
	f := newFleet(t).start("abcd")
	a := f.hosts['a']
	f.ok(a.Move(f.ctx, f.voters("abc"), 1, 2, 3))
	for id := range shard.ID(3) {
		f.ok(a.Lead(f.ctx, id+1, a.Host().ID()))
	}
	// The directory goes to the empty host last of all, so the controller has had its turn.
	f.until("the directory moves", func() bool {
		s, err := a.Directory(f.ctx)
		return err == nil && strings.Contains(f.letters(s.Status.Membership.Voters), "d")
	})
	f.balanced('a', holds("d", 0))
	f.until("a leads all", func() bool {
		return !slices.ContainsFunc(f.shards('a'), func(s cluster.ShardStatus) bool { return s.Status.Leader != a.Host().ID() })
	})
	f.ok(a.Unpin(f.ctx))
	f.balanced('a', holds("d", 2))
}

func TestOnlyADrainMovesShardsWhileBalancingIsOff(t *testing.T) {
	t.Parallel()
	f := newFleet(t).start("abc")
	a := f.hosts['a']
	f.ok(a.SetBalance(f.ctx, false))
	f.ok(a.SetReplicas(f.ctx, 2))
	f.ok(a.Drain(f.ctx, f.hosts['c'].Host().ID()))
	f.until("c is empty", func() bool {
		replicas, err := f.hosts['c'].Host().Replicas(f.ctx)
		return err == nil && len(replicas) == 0
	})
	f.ok(a.SetReplicas(f.ctx, 1))
	f.ok(a.CancelDrain(f.ctx, f.hosts['c'].Host().ID()))
	// A repair shows that the controller has had turns since.
	f.ok(a.Repair(f.ctx, 1, a.Host().ID()))
	steps, err := a.Plan(f.ctx)
	f.ok(err)
	if resizes := slices.DeleteFunc(steps, func(s cluster.Step) bool { return s.Shard == cluster.DirectoryID || f.letters(s.From) != "ab" }); len(resizes) != 3 {
		t.Fatalf("got %+v", resizes)
	}
	f.ok(a.SetBalance(f.ctx, true))
	f.balanced('a', func(voters []string) bool {
		return slices.Equal(slices.Sorted(slices.Values(voters)), []string{"a", "b", "c"})
	})
	f.ok(a.SetReplicas(f.ctx, 3))
	f.balanced('a', holds("abc", 3))
	f.count('c', 1)
}

func TestAHostLowOnDiskGetsNoReplica(t *testing.T) {
	t.Parallel()
	f := newFleet(t)
	f.tune = func(cfg *cluster.Config) {
		if cfg.Host.Name == "d" {
			cfg.MinFreeBytes = 1 << 62
		}
	}
	f.start("abcde").balanced('a', func(voters []string) bool { return holds("d", 0)(voters) && holds("e", 2)(voters) })
}

func TestOneLowHostStopsGrowthOnlyAtLevelOne(t *testing.T) {
	t.Parallel()
	for level, want := range map[uint32]bool{1: false, 2: true} {
		f := newFleet(t)
		f.tune = func(cfg *cluster.Config) {
			if cfg.Host.MaxLevel = level; cfg.Host.Name == "c" {
				cfg.MinFreeBytes = 1 << 62
			}
		}
		a, voters := f.start("abc").hosts['a'], f.voters("abc").Voters
		f.until(fmt.Sprintf("c is low, and room at level %d is %v", level, want), func() bool {
			return a.LowOnDisk(voters...) && a.HasRoom(voters...) == want && a.LowOnDisk(voters...)
		})
		f.stop("abc")
	}
}

// slowTally takes no snapshot until its gate is closed.
type slowTally struct {
	tally
	gate <-chan struct{}
}

func (s slowTally) Snapshot() (shard.Snapshot, error) {
	snapshot, err := s.tally.Snapshot()
	return slowImage{snapshot, s.gate}, err
}

type slowImage struct {
	shard.Snapshot
	gate <-chan struct{}
}

func (s slowImage) WriteTo(w io.Writer) (int64, error) {
	<-s.gate
	return s.Snapshot.WriteTo(w)
}

func TestMovesAreLimitedAndOutliveTheirController(t *testing.T) {
	t.Parallel()
	f, gate := newFleet(t), make(chan struct{})
	f.machine = func(shard.Info) (shard.StateMachine, error) { return slowTally{tally{}, gate}, nil }
	f.tune = func(cfg *cluster.Config) { cfg.MaxMoves = 1 }
	a := f.start("abcdef").hosts['a']
	release := sync.OnceFunc(func() { close(gate) })
	defer release()
	moving := func() int {
		n := len(slices.DeleteFunc(f.shards('a'), func(s cluster.ShardStatus) bool { return s.Status.Membership.Phase == shard.Stable }))
		if n > 1 {
			t.Fatalf("%d shards are moving", n)
		}
		return n
	}
	f.until("a move begins", func() bool { return moving() == 1 })
	for _, name := range "abc" {
		f.until("the directory has another leader", func() bool {
			return a.Host().Shard(cluster.DirectoryID).TransferLeadership(f.ctx, f.hosts[name].Host().ID()) == nil
		})
		for end := time.Now().Add(400 * time.Millisecond); time.Now().Before(end); time.Sleep(20 * time.Millisecond) {
			moving()
		}
	}
	release()
	f.balanced('a', func(voters []string) bool { return !holds("f", 0)(voters) })
	f.count('f', 1)
}

// brittleTally stops its replica, once.
type brittleTally struct {
	tally
	broken *atomic.Bool
}

func (b brittleTally) Apply(commands []shard.Command) error {
	if b.broken.Swap(false) {
		return errors.New("rot")
	}
	return b.tally.Apply(commands)
}

func TestAFailedFollowerIsShownAndRepaired(t *testing.T) {
	t.Parallel()
	f, broken := newFleet(t), new(atomic.Bool)
	f.open("ab", "h", "p")
	f.machine = func(shard.Info) (shard.StateMachine, error) { return brittleTally{tally{}, broken}, nil }
	a, c := f.start("c").hosts['a'], f.hosts['c'].Host().ID()
	f.ok(a.Lead(f.ctx, 1, a.Host().ID()))
	broken.Store(true)
	_, err := a.Keys("words").Write(f.ctx, "a", []byte("a"))
	f.ok(err)
	f.until("the failure shows", func() bool { return strings.Contains(f.shards('b')[0].Failures[c], "rot") })
	f.ok(a.Repair(f.ctx, 1, c))
	verdicts, err := a.Verify(f.ctx, 1)
	if s := f.shards('b')[0]; err != nil || !verdicts[0].OK() || len(verdicts[0].Checksums) != 3 || len(s.Failures) > 0 {
		t.Errorf("got %+v, %v, %+v", verdicts, err, s)
	}
}

func TestABalancedClusterIsLeftAlone(t *testing.T) {
	t.Parallel()
	f := newFleet(t).start("abcd")
	f.balanced('a', holds("d", 2))
	var surveys atomic.Int64
	f.hosts['d'].CountSurveys(&surveys)
	f.until("ten ticks pass without a survey", func() bool {
		before := surveys.Load()
		time.Sleep(1500 * time.Millisecond)
		return surveys.Load() == before
	})
	before := surveys.Load()
	f.ok(f.hosts['a'].SetBalance(f.ctx, false))
	f.until("a change is looked into", func() bool { return surveys.Load() > before })
}

func TestAWipedHostIsDroppedOnceItsSuccessorDrains(t *testing.T) {
	t.Parallel()
	f := newFleet(t).startManual("d")
	a := f.hosts['a']
	f.ok(a.Move(f.ctx, f.voters("abcd"), 1))
	f.stop("d")
	f.ok(os.RemoveAll(filepath.Join(f.dir, "d")))
	// The successor has no room, so the shard waits for it.
	f.also(func(cfg *cluster.Config) { cfg.MinFreeBytes = 1 << 60 }).open("d")
	f.ready("d")
	f.until("the successor drains", func() bool { return a.Drain(f.ctx, f.hosts['d'].Host().ID()) == nil })
	f.until("the shard has only its live voters", func() bool {
		m := f.shards('a')[0].Status.Membership
		return m.Phase == shard.Stable && sameHosts(m.Voters, f.voters("abc").Voters)
	})
}
