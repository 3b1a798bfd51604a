package host_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A newsletter emits each command, with its first letter as the key.
type newsletter struct{ Events feed.History }

func (j *newsletter) Apply(line string, at shard.Stamp) (struct{}, error) {
	j.Events.Emit(at, line[:1], []byte(line))
	return struct{}{}, nil
}
func (j *newsletter) Query(struct{}) (struct{}, error) { return struct{}{}, nil }
func (j *newsletter) Feed() shard.Feed                 { return &j.Events }

func (j *newsletter) Split(child shard.Info) (*newsletter, error) {
	return &newsletter{j.Events.Split(router.Range{Shard: child.ID, Start: string(child.Params)})}, nil
}

var newsletterKind = shard.InMemory("newsletter", &newsletter{})

type feedFixture struct {
	*hosttest.Cluster
	t *testing.T
}

// withFeed runs a test on hosts a to f, with shard 1 on a, b and c.
func withFeed(t *testing.T, historyBytes int64, test func(f feedFixture)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := hosttest.New(t, hosttest.Config{
			Hosts: strings.Split("abcdef", ""), Machines: map[string]shard.Factory{"newsletter": newsletterKind.Open},
			Configure: func(c *host.Config) { c.FeedBytes, c.ElectionTimeout = historyBytes, time.Second },
		})
		f := feedFixture{c, t}
		f.must(c.Host("a").Create(t.Context(), host.Spec{ID: 1, Kind: "newsletter", Voters: c.IDs("a", "b", "c")}))
		test(f)
	})
}

func (f feedFixture) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f feedFixture) write(on string, lines ...string) {
	f.t.Helper()
	_, err := host.Bind(newsletterKind, f.Host(on).Shard(1)).WriteBatch(f.t.Context(), lines)
	f.must(err)
}

func (f feedFixture) watch(on string, o feed.Options) feed.Watcher {
	f.t.Helper()
	w, err := f.Host(on).Shard(1).Watch(f.t.Context(), o)
	f.must(err)
	f.t.Cleanup(w.Close)
	return w
}

// read returns the next n events, or fewer and an error.
func (f feedFixture) read(w feed.Watcher, n int) (lines []string, err error) {
	ctx, cancel := context.WithTimeout(f.t.Context(), time.Minute)
	defer cancel()
	for e, err := range w.Events(ctx) {
		if err != nil {
			return lines, err
		}
		if lines = append(lines, string(e.Value)); len(lines) == n {
			break
		}
	}
	return lines, nil
}

func (f feedFixture) expect(w feed.Watcher, want ...string) {
	f.t.Helper()
	if got, err := f.read(w, len(want)); !slices.Equal(got, want) {
		f.t.Fatalf("got %.20q and %v, not %.20q", got, err, want)
	}
}

func TestFeedOutlastsElectionsMovesAndCrashes(t *testing.T) {
	withFeed(t, 0, func(f feedFixture) {
		f.write("a", "x0")
		all, some := f.watch("f", feed.Options{}), f.watch("e", feed.Options{Keys: feed.Key("y")})
		start := all.Cursor()
		f.write("a", "x1", "y1", "x2")
		f.expect(all, "x1")
		f.expect(f.watch("b", feed.Options{After: all.Cursor()}), "y1", "x2")

		leader := f.Leader(1)
		f.Crash(leader)
		f.write("d", "y2")
		f.expect(all, "y1", "x2", "y2")
		f.Restart(leader)
		err := f.Host("d").Shard(1).Change(f.t.Context(), shard.Change{Voters: f.IDs("d", "e", "f")})
		f.must(err)
		f.write("a", "y3")
		f.expect(some, "y1", "y2", "y3")

		for _, name := range f.Names() {
			f.Crash(name)
		}
		for _, name := range f.Names() {
			f.Restart(name)
		}
		f.write("a", "x3")
		after, err := feed.ParseCursor(start.String())
		f.must(err)
		f.expect(f.watch("a", feed.Options{After: after}), "x1", "y1", "x2", "y2", "y3", "x3")
	})
}

func TestWatchedShardSleeps(t *testing.T) {
	withFeed(t, 0, func(f feedFixture) {
		local, remote := f.watch("b", feed.Options{}), f.watch("f", feed.Options{})
		time.Sleep(20 * time.Second) // of the bubble's clock
		for range 100 {
			time.Sleep(100 * time.Millisecond)
			if replicas, err := f.Host("a").Replicas(f.t.Context()); err != nil || !replicas[0].Asleep {
				f.t.Fatalf("the shard is awake (%v)", err)
			}
		}
		f.write("c", "x")
		written := time.Now()
		f.expect(local, "x")
		if f.expect(remote, "x"); time.Since(written) > 0 {
			f.t.Fatalf("the event waited %v for a timer", time.Since(written))
		}
	})
}

func TestWatcherThatIsCutOffIsTold(t *testing.T) {
	for _, role := range []string{"leader", "follower", "outsider"} {
		t.Run(role, func(t *testing.T) {
			withFeed(t, 0, func(f feedFixture) {
				name, other := f.Leader(1), "d"
				switch role {
				case "follower":
					name = map[string]string{"a": "b", "b": "c", "c": "a"}[name]
				case "outsider":
					name = "f"
				}
				w := f.watch(name, feed.Options{})
				time.Sleep(20 * time.Second) // of the bubble's clock, so that the shard sleeps and is unloaded
				f.Partition(name)
				cut := time.Now()
				if _, err := f.read(w, 1); err == nil || time.Since(cut) > 8*time.Second {
					f.t.Fatalf("got %v after %v", err, time.Since(cut))
				}
				f.write(other, "x")
				f.expect(f.watch(other, feed.Options{After: w.Cursor()}), "x")
			})
		})
	}
}

func TestOldCursorIsRefusedAndIdleOneMovesUp(t *testing.T) {
	withFeed(t, 64<<10, func(f feedFixture) {
		idle, stalled := f.watch("d", feed.Options{Keys: feed.Key("y")}), f.watch("e", feed.Options{})
		start := stalled.Cursor()
		// This is more than a host keeps in memory, and than a shard records with no renewal.
		for i := range 90 {
			f.write("a", fmt.Sprint("x", i, strings.Repeat(".", 400<<10)))
			synctest.Wait()
			time.Sleep(50 * time.Millisecond) // of the bubble's clock, for the pause between pushes
			for ok := true; ok; {
				var err error
				_, ok, err = idle.Poll()
				f.must(err)
			}
		}
		f.write("a", "y")
		f.expect(f.watch("b", feed.Options{Keys: feed.Key("y"), After: idle.Cursor()}), "y")
		_, err := f.Host("b").Shard(1).Watch(f.t.Context(), feed.Options{After: start})
		if _, late := f.read(stalled, 1); !errors.Is(err, feed.ErrCursorLost) || !errors.Is(late, feed.ErrCursorLost) {
			f.t.Fatalf("an old cursor gave %v, and a watcher that was not read %v", err, late)
		}
	})
}

func TestCursorFromLostWritesIsRefused(t *testing.T) {
	withFeed(t, 0, func(f feedFixture) {
		w := f.watch("d", feed.Options{})
		f.write("c", "x1")
		f.Stop("c")
		f.write("a", "x2")
		f.expect(w, "x1", "x2")
		f.Stop("a")
		f.Stop("b")
		f.Restart("c")
		_, err := f.Host("c").Shard(1).Force(f.t.Context(), host.ForceOptions{AcceptDataLoss: true})
		f.must(err)
		f.write("c", "x3", "x4", "x5")
		if _, err := f.Host("e").Shard(1).Watch(f.t.Context(), feed.Options{After: w.Cursor()}); !errors.Is(err, feed.ErrCursorLost) {
			f.t.Fatal(err)
		}
	})
}

// The push that is lost is of the last event, so no later one shows the gap.
func TestLostPushIsMadeUpFor(t *testing.T) {
	withFeed(t, 0, func(f feedFixture) {
		w, leader := f.watch("f", feed.Options{}), f.Leader(1)
		for i, cut := range [][2]string{{leader, "f"}, {"f", leader}} {
			time.Sleep(5 * time.Second) // of the bubble's clock
			f.Cut(cut[0], cut[1])
			f.write(leader, fmt.Sprint("x", i))
			time.Sleep(200 * time.Millisecond)
			f.HealAll()
			f.expect(w, fmt.Sprint("x", i))
		}
	})
}

func TestHistoryInMemoryIsSplit(t *testing.T) {
	withFeed(t, 0, func(f feedFixture) {
		w := f.watch("e", feed.Options{Keys: feed.Range{Start: "m"}})
		start := w.Cursor()
		f.write("a", "x1")
		f.must(f.Host("a").Shard(1).Split(f.t.Context(), 2, []byte("k")))
		_, err := host.Bind(newsletterKind, f.Host("a").Shard(2)).Write(f.t.Context(), "x2")
		f.must(err)
		f.expect(w, "x1", "x2")
		f.expect(f.watch("f", feed.Options{Keys: feed.Range{Start: "m"}, After: start}), "x1", "x2")
		if places := w.Cursor().Places; len(places) != 1 || places[0].Shard != 2 {
			f.t.Fatalf("the watcher follows %v", places)
		}
	})
}

// No later event shows the gap that this one leaves in the pushes.
func TestEventTooLargeToPushArrives(t *testing.T) {
	withFeed(t, 0, func(f feedFixture) {
		w, line := f.watch("f", feed.Options{}), strings.Repeat("x", 5<<20)
		time.Sleep(2 * time.Second) // of the bubble's clock, so that the subscription stands
		f.write("a", line)
		f.expect(w, line)
	})
}

// The old leader's push is lost, and the new leader has nothing to push.
func TestEventFromJustBeforeANewLeaderArrives(t *testing.T) {
	withFeed(t, 0, func(f feedFixture) {
		w, leader := f.watch("f", feed.Options{}), f.Leader(1)
		time.Sleep(2 * time.Second) // of the bubble's clock, so that the subscription stands
		f.Cut(leader, "f")
		f.write(leader, "x")
		time.Sleep(100 * time.Millisecond) // so that the followers apply it
		next := map[string]string{"a": "b", "b": "c", "c": "a"}[leader]
		f.must(f.Host(leader).Shard(1).TransferLeadership(f.t.Context(), f.Host(next).ID()))
		f.expect(w, "x")
	})
}

func TestLatePushRepeatsNothingToAWatcherThatIsAhead(t *testing.T) {
	withFeed(t, 0, func(f feedFixture) {
		first, large := f.watch("f", feed.Options{}), strings.Repeat("x", 64<<10)
		time.Sleep(2 * time.Second) // of the bubble's clock, so that the subscription stands
		f.write("a", large)
		f.expect(first, large)
		// The leader pauses after a large push, and meanwhile a watcher begins after this event.
		f.write("a", "x1")
		second := f.watch("f", feed.Options{})
		if b, _, err := second.Poll(); err != nil || !b.CaughtUp {
			f.t.Fatalf("got %+v and %v", b, err)
		}
		f.write("a", "x2")
		f.expect(first, "x1", "x2")
		f.expect(second, "x2")
	})
}
