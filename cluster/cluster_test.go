package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

// A fleet is hosts with one-letter names, of which a, b and c are the founders.
type fleet struct {
	*testing.T
	ctx     context.Context
	dir     string
	network *memory.Network
	hosts   map[rune]*cluster.Cluster
	machine shard.Factory
	tune    func(*cluster.Config)
}

func newFleet(t *testing.T) *fleet {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return &fleet{t, ctx, t.TempDir(), memory.NewNetwork(), map[rune]*cluster.Cluster{}, newTally, func(*cluster.Config) {}}
}

func (f *fleet) ok(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f *fleet) open(names string, splits ...string) {
	f.Helper()
	for _, r := range names {
		name := string(r)
		peers, err := f.network.Listen(name)
		f.ok(err)
		cfg := host.Config{
			Name: name, Dir: filepath.Join(f.dir, name), Transport: peers, Join: []string{"c"},
			ElectionTimeout: 300 * time.Millisecond, Logger: slog.New(slog.DiscardHandler),
		}
		if r <= 'c' {
			cfg.Join, cfg.Founders = nil, map[string]string{"a": "a", "b": "b", "c": "c"}
		}
		config := cluster.Config{Host: cfg, Spaces: []cluster.Space{{Kind: "words", Machine: f.machine, Splits: splits}}}
		f.tune(&config)
		c, err := cluster.Open(config)
		f.ok(err)
		f.hosts[r] = c
		f.Cleanup(func() { _ = c.Close() })
	}
}

func (f *fleet) ready(names string) {
	f.Helper()
	for _, r := range names {
		f.ok(f.hosts[r].Ready(f.ctx))
	}
}

// start runs hosts of a cluster of three shards, until a knows them all.
func (f *fleet) start(names string) *fleet {
	f.Helper()
	f.open(names, "h", "p")
	f.ready(names)
	f.until("the hosts meet", func() bool { return len(f.hosts[rune(names[0])].Host().Members()) >= len(names) })
	return f
}

// startManual is start for abc and more hosts, with balancing off.
func (f *fleet) startManual(more string) *fleet {
	f.Helper()
	f.ok(f.start("abc").hosts['a'].SetBalance(f.ctx, false))
	f.open(more)
	f.ready(more)
	f.until("the hosts meet", func() bool { return len(f.hosts['a'].Host().Members()) == 3+len(more) })
	return f
}

func (f *fleet) stop(names string) {
	f.Helper()
	for _, r := range names {
		f.ok(f.hosts[r].Close())
	}
}

func (f *fleet) voters(names string) (c shard.Change) {
	for _, r := range names {
		c.Voters = append(c.Voters, f.hosts[r].Host().ID())
	}
	return c
}

func (f *fleet) until(what string, holds func() bool) {
	f.Helper()
	for !holds() {
		select {
		case <-f.ctx.Done():
			f.Fatal("timed out before", what)
		case <-time.After(10 * time.Millisecond):
		}
	}
}

func (f *fleet) shards(via rune) []cluster.ShardStatus {
	f.Helper()
	list, err := f.hosts[via].Shards(f.ctx)
	f.ok(err)
	return list
}

// count writes a word to each shard, and checks that it is the nth time.
func (f *fleet) count(via rune, n int) {
	f.Helper()
	words := f.hosts[via].Keys("words")
	for _, word := range []string{"a", "h", "z"} {
		_, err := words.Write(f.ctx, word, []byte(word))
		f.ok(err)
	}
	got, err := words.ReadAll(f.ctx, "", "", nil)
	if want := fmt.Sprintf(`[{"a":%d} {"h":%[1]d} {"z":%[1]d}]`, n); err != nil || fmt.Sprintf("%s", got) != want {
		f.Fatalf("got %s, %v, want %s", got, err, want)
	}
}

func sameHosts(a, b []shard.HostID) bool {
	return slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
}

func TestDataIsServedWithoutTheDirectory(t *testing.T) {
	f := newFleet(t).startManual("de")
	f.count('e', 1)
	to := f.voters("cde")
	f.ok(f.hosts['a'].Move(f.ctx, to, 1, 2, 3))
	f.ok(f.hosts['c'].Keys("words").Refresh(f.ctx))
	f.stop("abcde")

	f.open("cde")
	f.count('d', 2)
	f.until("every shard has a quorum", func() bool {
		return !slices.ContainsFunc(f.shards('c'), func(s cluster.ShardStatus) bool { return !s.HasQuorum() })
	})
	for _, s := range f.shards('c') {
		if !s.Pinned || !sameHosts(s.Range.Hosts, to.Voters) || !sameHosts(s.Status.Membership.Voters, to.Voters) {
			t.Errorf("got %+v", s)
		}
	}
	verdicts, err := f.hosts['e'].Verify(f.ctx)
	if err != nil || len(verdicts) != 3 || slices.ContainsFunc(verdicts, func(v cluster.Verdict) bool { return !v.OK() }) {
		t.Errorf("got %+v, %v", verdicts, err)
	}
	f.until("the directory is seen to lack a majority", func() bool {
		s, err := f.hosts['d'].Directory(f.ctx)
		f.ok(err)
		return !s.HasQuorum() && s.Status.OldSide == shard.Side{Voters: 3, Reachable: 1}
	})

	// A host whose map is damaged gets another from its peers.
	f.stop("e")
	f.ok(os.WriteFile(filepath.Join(f.dir, "e", "cluster.map"), []byte("rot"), 0o600))
	f.open("e")
	f.count('e', 3)
}

func TestInterruptedFoundingGoesOn(t *testing.T) {
	for _, after := range []time.Duration{0, 20 * time.Millisecond, 80 * time.Millisecond, 300 * time.Millisecond} {
		f := newFleet(t)
		f.open("abc", "h", "p")
		ctx, cancel := context.WithTimeout(f.ctx, after)
		_ = f.hosts['a'].Ready(ctx)
		cancel()
		f.stop("abc")
		f.start("cba").count('b', 1)
		f.stop("abc")
	}
}

func TestFoundersThatDisagreeGetOneMap(t *testing.T) {
	f := newFleet(t)
	f.open("a", "h")
	f.open("bc", "h", "p")
	f.ready("abc")
	if a, b := f.shards('a'), f.shards('b'); len(a) != len(b) {
		t.Errorf("a has %d shards and b has %d", len(a), len(b))
	}
	if _, err := f.hosts['a'].Keys("other").Read(f.ctx, "", nil); err == nil || !strings.Contains(err.Error(), `"other"`) {
		t.Errorf("an unknown space gave %v", err)
	}
}

func TestRefusedOrCancelledMoveLeavesNoPin(t *testing.T) {
	f := newFleet(t).startManual("de")
	a := f.hosts['a']
	for want, err := range map[error]error{
		shard.ErrNoVoters:      a.Move(f.ctx, shard.Change{}, 1),
		shard.ErrUnknownHost:   a.Move(f.ctx, shard.Change{Voters: []shard.HostID{42}}, 1),
		shard.ErrInvalidChange: a.Move(f.ctx, f.voters("aa"), 1),
		shard.ErrNotFound:      a.Move(f.ctx, f.voters("a"), 1, 4),
	} {
		if !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
	wanted := func(names string) {
		t.Helper()
		if got := f.shards('a')[0].Range.Hosts; !sameHosts(got, f.voters(names).Voters) {
			t.Errorf("shard 1 is wanted on %v, not on %s", got, names)
		}
	}
	wanted("abc")
	f.stop("de")
	f.ok(a.StartMove(f.ctx, f.voters("cde"), 1))
	if err := a.StartMove(f.ctx, f.voters("ab"), 1); !errors.Is(err, shard.ErrChangeUnderWay) {
		t.Errorf("a second move got %v", err)
	}
	wanted("cde")
	f.ok(a.CancelMove(f.ctx, 1))
	wanted("abc")
	f.count('a', 1)
}

func TestDirectoryMoves(t *testing.T) {
	f := newFleet(t).startManual("de")
	f.ok(f.hosts['a'].Move(f.ctx, f.voters("cde"), cluster.DirectoryID, 1, 2, 3))
	f.stop("ab")
	f.ok(f.hosts['e'].Move(f.ctx, f.voters("de"), 2))
	f.count('c', 1)
}

func TestVerifyNamesTheReplicaThatDiffers(t *testing.T) {
	f := newFleet(t)
	f.open("ab", "h", "p")
	f.machine = func(info shard.Info) (shard.StateMachine, error) {
		r, err := cluster.RangeOf(info)
		if r.Contains("k") {
			return tally{"rot": 1}, err
		}
		return tally{}, err
	}
	verdicts, err := f.start("c").hosts['a'].Verify(f.ctx)
	f.ok(err)
	if !verdicts[0].OK() || !verdicts[2].OK() || !slices.Equal(verdicts[1].Differing, f.voters("c").Voters) {
		t.Errorf("got %+v", verdicts)
	}
}
