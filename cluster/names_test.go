package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

// A room keeps its messages, after its name if it was created with one.
type room struct{ Lines []string }

func (r *room) Init(info shard.Info) {
	if name, err := cluster.NameOf(info); err == nil {
		r.Lines = []string{name}
	}
}

func (r *room) Apply(line string, _ shard.Stamp) (int, error) {
	r.Lines = append(r.Lines, line)
	return len(r.Lines), nil
}

func (r *room) Query(struct{}) (string, error) { return strings.Join(r.Lines, " "), nil }

var roomKind = shard.InMemory("room", &room{})

// withRooms runs a test in simulated time, on a fleet that has named shards and no key space.
func withRooms(t *testing.T, test func(f *fleet)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		f := &fleet{t, ctx, "/" + t.Name(), memory.NewNetwork(), map[rune]*cluster.Cluster{}, nil, func(cfg *cluster.Config) {
			cfg.Spaces, cfg.Named, cfg.MinFreeBytes = nil, map[string]shard.Factory{"room": roomKind.Open}, -1
			if testing.Verbose() {
				cfg.Host.Logger = slog.New(slog.NewTextHandler(t.Output(), nil))
			}
		}}
		for _, name := range "abcdefr" {
			t.Cleanup(vfs.Mount(f.dir+"/"+string(name), memfs.New()))
		}
		test(f)
	})
}

// also adds to the settings of the hosts that are opened from now on.
func (f *fleet) also(tune func(*cluster.Config)) *fleet {
	before := f.tune
	f.tune = func(cfg *cluster.Config) { before(cfg); tune(cfg) }
	return f
}

func (f *fleet) rooms(via rune) cluster.TypedNames[string, int, struct{}, string] {
	return cluster.BindNames(roomKind, f.hosts[via])
}

func (f *fleet) say(via rune, name, line string) {
	f.Helper()
	_, err := f.rooms(via).Write(f.ctx, name, line)
	f.ok(err)
}

func (f *fleet) hear(via rune, name, want string) {
	f.Helper()
	if got, err := f.rooms(via).Read(f.ctx, name, struct{}{}); err != nil || got != want {
		f.Fatalf("through %c, room %q has %q, %v, want %q", via, name, got, err, want)
	}
}

func (f *fleet) is(err, want error) {
	f.Helper()
	if !errors.Is(err, want) || want != shard.ErrOutcomeUnknown && errors.Is(err, shard.ErrOutcomeUnknown) { //nolint:errorlint // want is a bare cause
		f.Fatalf("got %v, want %v", err, want)
	}
}

// briefly returns a context for a call that is expected to get nowhere.
func (f *fleet) briefly() context.Context {
	ctx, cancel := context.WithTimeout(f.ctx, 3*time.Second)
	f.Cleanup(cancel)
	return ctx
}

func (f *fleet) create(via rune, names ...string) []shard.ID {
	f.Helper()
	ids, err := f.rooms(via).Create(f.ctx, names...)
	f.ok(err)
	return ids
}

func (f *fleet) list(via rune) string {
	f.Helper()
	names, err := f.rooms(via).List(f.ctx)
	f.ok(err)
	return strings.Join(names, " ")
}

// held lists the shards but the directory of which some of the hosts have a replica.
func (f *fleet) held(hosts string) (ids []shard.ID) {
	f.Helper()
	for _, r := range hosts {
		replicas, err := f.hosts[r].Host().Replicas(f.ctx)
		f.ok(err)
		for _, s := range replicas {
			if s.ID != cluster.DirectoryID {
				ids = append(ids, s.ID)
			}
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

func numbered(n int) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = fmt.Sprint("room-", i)
	}
	return names
}

func TestRacingCallersGetOneShard(t *testing.T) {
	withRooms(t, func(f *fleet) {
		f.start("abcd")
		var wg sync.WaitGroup
		for _, via := range "abcdabcdabcd" {
			wg.Go(func() {
				if _, err := f.rooms(via).Write(f.ctx, "lobby", "x"); err != nil {
					f.Error(err)
				}
			})
		}
		wg.Wait()
		f.hear('d', "lobby", "lobby"+strings.Repeat(" x", 12))
		ids := f.create('b', "attic", "lobby", "attic")
		if held := f.held("abcd"); ids[0] != ids[2] || !slices.Equal(held, []shard.ID{ids[1], ids[0]}) {
			f.Errorf("the names are shards %v, and the hosts have %v", ids, held)
		}
		if s := f.shards('c'); f.list('a') != "attic lobby" || len(s) != 2 || s[0].Name != "lobby" || s[0].Kind != "room" || s[0].Range.Shard != ids[1] {
			f.Errorf("the names are %q, and the shards %+v", f.list('a'), s)
		}
		f.ok(f.rooms('c').Delete(f.ctx, "lobby", "cellar"))
		_, err := f.rooms('a').Read(f.ctx, "lobby", struct{}{})
		f.is(err, cluster.ErrNoName)
		if held := f.held("abcd"); f.list('d') != "attic" || !slices.Equal(held, ids[:1]) {
			f.Errorf("the names are %q, and the hosts have %v", f.list('d'), held)
		}
	})
}

func TestBadNamesAndKindsAreRefused(t *testing.T) {
	withRooms(t, func(f *fleet) {
		f.start("abc")
		for _, name := range []string{"", strings.Repeat("x", 256), "\xff", "a\nb", "\x1b[2J", "\u009b"} {
			_, err := f.rooms('a').Write(f.ctx, name, "x")
			f.is(err, cluster.ErrInvalidName)
			_, err = f.rooms('a').Find(f.ctx, name)
			f.is(err, cluster.ErrInvalidName)
			f.is(f.rooms('a').Delete(f.ctx, name), cluster.ErrInvalidName)
		}
		_, err := f.rooms('a').Create(f.ctx, make([]string, 1_000_001)...)
		f.is(err, shard.ErrTooLarge)
		for _, kind := range []string{"hall", "cluster.directory"} {
			if _, err := f.hosts['a'].Names(kind).Create(f.ctx, "x"); err == nil || !strings.Contains(err.Error(), kind) {
				f.Errorf("kind %s gave %v", kind, err)
			}
		}
		f.create('a', strings.Repeat("x", 255), "../é <b>")
	})
}

func TestNamesNeedLevel2(t *testing.T) {
	withRooms(t, func(f *fleet) {
		f.also(func(cfg *cluster.Config) { cfg.Host.MaxLevel = 1 }).start("abc")
		_, err := f.rooms('a').Write(f.ctx, "lobby", "x")
		f.is(err, shard.ErrNeedsUpgrade)
		f.is(f.rooms('a').Delete(f.ctx, "lobby"), shard.ErrNeedsUpgrade)
		f.is(f.rooms('a').Adopt(f.ctx, "lobby", 7), shard.ErrNeedsUpgrade)
		f.stop("abc")
		f.also(func(cfg *cluster.Config) { cfg.Host.MaxLevel = 0 }).start("abc")
		f.until("the level rises", func() bool { return f.hosts['a'].Host().FinishUpgrade(f.ctx) == nil })
		f.say('b', "lobby", "x")
	})
}

func TestNamedShardsArePlacedDrainedRepairedAndVerified(t *testing.T) {
	withRooms(t, func(f *fleet) {
		f.also(func(cfg *cluster.Config) { cfg.ReplaceAfter = 5 * time.Second }).start("abcd")
		a := f.hosts['a']
		f.until("every host is up", func() bool {
			return !slices.ContainsFunc(a.Hosts(), func(h cluster.HostStatus) bool { return !h.Live })
		})
		ids := f.create('a', numbered(20)...)
		for _, r := range "abcd" {
			if n := len(f.held(string(r))); n != 15 {
				f.Errorf("host %c starts with %d replicas of 60", r, n)
			}
		}
		f.say('a', "room-0", "x")
		f.start("e").balanced('a', holds("e", 12))
		f.ok(a.Drain(f.ctx, f.voters("b").Voters[0]))
		f.create('b', "late")
		f.until("b is drained", func() bool {
			left, err := a.LeftToDrain(f.ctx, f.voters("b").Voters[0])
			return err == nil && len(left) == 0
		})
		f.ok(a.Expel(f.ctx, f.voters("b").Voters[0]))
		f.stop("c")
		f.balanced('a', holds("c", 0))
		f.ok(a.Repair(f.ctx, ids[0], f.voters("d").Voters[0]))
		f.ok(a.Move(f.ctx, f.voters("ae"), ids[1]))
		f.ok(a.Unpin(f.ctx))
		f.balanced('a', holds("ade", 21))
		verdicts, err := f.hosts['e'].Verify(f.ctx)
		if err != nil || len(verdicts) != 21 || slices.ContainsFunc(verdicts, func(v cluster.Verdict) bool { return !v.OK() }) {
			f.Errorf("got %+v, %v", verdicts, err)
		}
		f.hear('d', "room-0", "room-0 x")
	})
}

func TestKnownNamesWorkWithoutTheDirectory(t *testing.T) {
	withRooms(t, func(f *fleet) {
		f.startManual("de")
		f.say('a', "lobby", "x")
		f.ok(f.hosts['a'].Move(f.ctx, f.voters("cde"), f.create('a', "lobby")...))
		f.stop("abcde")
		f.open("de")
		f.say('d', "lobby", "y")
		f.hear('e', "lobby", "lobby x y")
		if _, err := f.rooms('e').Find(f.briefly(), "attic"); err == nil || f.list('e') != "lobby" {
			f.Errorf("a new name gave %v, and the names are %q", err, f.list('e'))
		} else if errors.Is(err, cluster.ErrNoName) {
			f.Errorf("a name that cannot be looked up is said not to exist: %v", err)
		}
	})
}

func TestAHostThatMissedADeleteFindsTheNewShard(t *testing.T) {
	for _, via := range "cd" { // c has a replica of the old shard, and d has none.
		withRooms(t, func(f *fleet) {
			f.startManual("de")
			old := f.create('a', "lobby", "attic")
			f.ok(f.hosts['a'].Move(f.ctx, f.voters("abc"), old...))
			f.say(via, "lobby", "old")
			f.stop(string(via))
			f.ok(f.rooms('a').Delete(f.ctx, "lobby", "attic"))
			f.say('b', "lobby", "new")
			f.open(string(via))
			if id, err := f.rooms(via).Find(f.ctx, "lobby"); id != old[0] {
				f.Fatalf("the host does not have the old shard cached: %d, %v", id, err)
			}
			f.hear(via, "lobby", "lobby new")
			_, err := f.rooms(via).Read(f.ctx, "attic", struct{}{})
			f.is(err, cluster.ErrNoName)
			f.until("the old replicas are gone", func() bool { return len(f.held("abcde")) == 1 })
		})
	}
}

func TestAdoptedShardsKeepTheirDataAndArePlaced(t *testing.T) {
	withRooms(t, func(f *fleet) {
		f.start("abcd")
		a, rooms := f.hosts['a'], f.rooms('a')
		const first = 1_000_000_001 // The cluster would give these IDs out next.
		for id := range shard.ID(3) {
			f.ok(a.Host().Create(f.ctx, host.Spec{ID: first + id, Kind: "room"}))
			_, err := host.Bind(roomKind, a.Host().Shard(first+id)).Write(f.ctx, "mine")
			f.ok(err)
		}
		f.is(a.Drain(f.ctx, f.voters("b").Voters[0]), shard.ErrInvalidChange)
		f.ok(rooms.Adopt(f.ctx, "one", first+1))
		f.ok(f.rooms('d').Adopt(f.ctx, "one", first+1))
		f.is(rooms.Adopt(f.ctx, "one", first), cluster.ErrNameTaken)
		f.is(rooms.Adopt(f.ctx, "two", first+1), shard.ErrIDTaken)
		if rooms.Adopt(f.ctx, "two", cluster.DirectoryID) == nil || rooms.Adopt(f.briefly(), "two", 7) == nil {
			f.Error("the directory, or a shard that does not exist, was adopted")
		}
		if ids := f.create('a', "new", "newer"); slices.Min(ids) < first+3 {
			f.Errorf("new shards got the IDs %v", ids)
		}
		time.Sleep(time.Minute) // A wrong removal would have happened by now.
		f.ok(rooms.Adopt(f.ctx, "zero", first))
		f.ok(rooms.Adopt(f.ctx, "two", first+2))
		f.ok(a.Drain(f.ctx, f.voters("b").Voters[0]))
		f.balanced('a', holds("b", 0))
		for _, name := range []string{"zero", "one", "two"} {
			f.hear('b', name, "mine")
		}
	})
}

func TestASpaceIsAddedOnceToARunningCluster(t *testing.T) {
	withRooms(t, func(f *fleet) {
		f.start("abc").stop("abc")
		f.also(func(cfg *cluster.Config) {
			cfg.Spaces = []cluster.Space{{Kind: "words", Machine: newTally, Splits: []string{"h", "p"}}}
		}).open("abc")
		if f.hosts['a'].Ready(f.ctx) == nil || f.hosts['a'].AddSpace(f.ctx, "room") == nil {
			f.Error("a space that was not added is ready, or one that is not configured was added")
		}
		var wg sync.WaitGroup
		for _, c := range f.hosts {
			wg.Go(func() {
				if err := errors.Join(c.AddSpace(f.ctx, "words"), c.Ready(f.ctx)); err != nil {
					f.Error(err)
				}
			})
		}
		wg.Wait()
		f.count('b', 1)
		if held := f.held("abc"); len(held) != 3 {
			f.Errorf("the hosts have shards %v", held)
		}
		f.start("d").balanced('d', holds("d", 2))
		f.count('d', 2)
	})
}

func TestStoredNamesAreFetchedAgainIfDamagedAndRefusedIfNewer(t *testing.T) {
	withRooms(t, func(f *fleet) {
		f.start("abc").say('a', "lobby", "hello")
		f.stop("c")
		dir := filepath.Join(f.dir, "c")
		path := filepath.Join(dir, "cluster.names")
		f.ok(vfs.WriteAtomic(vfs.For(path), path, []byte("RHNAMES\x02")))
		peers, err := f.network.Listen("c")
		f.ok(err)
		if _, err := cluster.Open(cluster.Config{Host: host.Config{Name: "c", Dir: dir, Transport: peers}}); err == nil || !strings.Contains(err.Error(), "cluster.names has format 2") {
			f.Fatalf("got %v", err)
		}
		f.ok(vfs.WriteAtomic(vfs.For(path), path, []byte("RHNAMES\x01rot")))
		f.open("c")
		f.hear('c', "lobby", "lobby hello")
	})
}
