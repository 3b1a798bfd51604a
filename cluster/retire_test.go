package cluster

import (
	"errors"
	"io"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

// A fakeFleet is a, b and c with shard 1 and the directory, and empty hosts d, e and f,
// on the fake clock and with balancing off.
type fakeFleet struct {
	*hosttest.Cluster
	t     *testing.T
	hosts map[string]*Cluster
}

func withFakeFleet(t *testing.T, test func(*testing.T, fakeFleet)) {
	synctest.Test(t, func(t *testing.T) {
		f := fakeFleet{t: t, hosts: map[string]*Cluster{}}
		f.Cluster = hosttest.New(t, hosttest.Config{Open: func(config host.Config) (*host.Host, io.Closer, error) {
			config.Machines, config.Logger = map[string]shard.Factory{"own": words.Open}, slog.New(slog.DiscardHandler)
			c, err := Open(Config{Host: config, Spaces: []Space{{Kind: words.Name(), Machine: words.Open}}, MinFreeBytes: -1})
			if err != nil {
				return nil, nil, err
			}
			f.hosts[config.Name] = c
			return c.Host(), c, nil
		}})
		f.ok(f.hosts["a"].SetBalance(t.Context(), false))
		for _, name := range []string{"d", "e", "f"} {
			f.Add(name)
			f.ok(f.hosts[name].Ready(t.Context()))
		}
		test(t, f)
	})
}

func (f fakeFleet) ok(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f fakeFleet) on(names string) []shard.HostID { return f.IDs(strings.Split(names, "")...) }

func (f fakeFleet) until(what string, holds func() bool) {
	f.t.Helper()
	for start := time.Now(); !holds(); time.Sleep(100 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			f.t.Fatal("it never came about that", what)
		}
	}
}

func (f fakeFleet) kill(names ...string) {
	for _, name := range names {
		f.Crash(name)
		f.until(name+" is missed", func() bool {
			m, err := f.Host("b").Lookup(name)
			return err == nil && !m.Live
		})
	}
}

func (f fakeFleet) refused(err error, text string) {
	f.t.Helper()
	if !errors.Is(err, shard.ErrInvalidChange) || !strings.Contains(err.Error(), text) {
		f.t.Fatalf("got %v, want a refusal with %q", err, text)
	}
}

func TestAHostIsNotRetiredFromUnderTheApplicationsOwnShards(t *testing.T) {
	withFakeFleet(t, func(t *testing.T, f fakeFleet) {
		const own, named = DirectoryID + 1, "(4503599627370497)"
		ctx, b, d := t.Context(), f.hosts["b"], f.on("d")[0]
		f.ok(b.Host().Create(ctx, host.Spec{ID: own, Kind: "own", Voters: f.on("de")}))
		f.refused(b.Drain(ctx, d), named)
		f.refused(b.Expel(ctx, d), named)
		f.kill("d")
		f.refused(b.Expel(ctx, d), named)
		f.kill("e")
		f.refused(b.Expel(ctx, d), "host e did not list")

		f.Restart("d")
		f.Restart("e")
		f.ok(b.Host().Shard(own).Change(ctx, shard.Change{Voters: f.on("ef")}))
		f.ok(b.Drain(ctx, d))
		f.ok(b.Expel(ctx, d))
		_, err := host.Bind(words, b.Host().Shard(own)).Write(ctx, "ant")
		f.ok(err)
	})
}

func TestADrainWaitsForTheChildOfASplitWhoseHostDied(t *testing.T) {
	withFakeFleet(t, func(t *testing.T, f fakeFleet) {
		ctx, b, d := t.Context(), f.hosts["b"], f.on("d")[0]
		f.ok(b.Move(ctx, shard.Change{Voters: f.on("def")}, 1))
		// The parent splits and moves on, and the directory has not heard the end of the split.
		f.ok(b.splitter.beginSplit(ctx, words.Name(), "dog", 1))
		params, err := proto.Marshal(&directorypb.Params{Start: []byte("dog"), Generation: 2})
		f.ok(errors.Join(err, b.Host().Shard(1).Split(ctx, 2, params)))
		f.ok(b.Move(ctx, shard.Change{Voters: f.on("abc")}, 1))
		f.ok(b.Drain(ctx, d))
		left := func() []shard.ID {
			left, err := b.LeftToDrain(ctx, d)
			f.ok(err)
			return left
		}
		if got := left(); !slices.Contains(got, 2) {
			t.Fatalf("with the child on d, the drain waits for %v", got)
		}
		for _, name := range []string{"d", "e", "f"} {
			f.Crash(name)
		}
		for range 10 {
			if time.Sleep(time.Second); !slices.Equal(left(), []shard.ID{2}) {
				t.Fatalf("with the child's hosts down, the drain waits for %v", left())
			}
		}
		f.refused(b.Expel(ctx, d), "")

		for _, name := range []string{"d", "e", "f"} {
			f.Restart(name)
		}
		f.until("the drain ends", func() bool { return len(left()) == 0 })
		if replicas, err := f.Host("d").Replicas(ctx); err != nil || len(replicas) > 0 {
			t.Errorf("d holds %+v, %v", replicas, err)
		}
	})
}

// The hosts may be unable to agree on the child's ID until the dead host is expelled.
func TestARecordedSplitDoesNotKeepADeadHostFromBeingExpelled(t *testing.T) {
	for _, voters := range [][2]string{{"a", "a"}, {"abc", "abd"}} {
		withFakeFleet(t, func(t *testing.T, f fakeFleet) {
			ctx, b := t.Context(), f.hosts["b"]
			f.ok(b.Move(ctx, shard.Change{Voters: f.on(voters[0])}, 1))
			f.kill("c")
			f.ok(b.splitter.beginSplit(ctx, words.Name(), "dog", 1))
			f.ok(b.Move(ctx, shard.Change{Voters: f.on(voters[1])}, 1))
			f.ok(b.Expel(ctx, f.on("c")[0]))
		})
	}
}
