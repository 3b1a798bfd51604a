package cluster_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/archive"
	"github.com/rafthost/raft-host/shard"
)

var wordsKind = shard.InMemory("words", &cluster.Words{Counts: map[string]int{}})

// withApplication runs a test on a fleet with rooms, and a key space that can be split.
func withApplication(t *testing.T, test func(f *fleet)) {
	withRooms(t, func(f *fleet) {
		test(f.also(func(cfg *cluster.Config) {
			cfg.Spaces = []cluster.Space{{Kind: "words", Machine: wordsKind.Open, Splits: []string{"m"}}}
		}))
	})
}

// word writes each word, and checks that it is the nth time.
func (f *fleet) word(via rune, n int, words ...string) {
	f.Helper()
	for _, word := range words {
		if got, err := cluster.BindKeys(wordsKind, f.hosts[via]).Write(f.ctx, word, word); err != nil || got != n {
			f.Fatalf("through %c, %.20q has been written %d times, %v, want %d", via, word, got, err, n)
		}
	}
}

func (f *fleet) starts(via rune) (starts []string) {
	for _, r := range f.hosts[via].Keys("words").Map().Ranges("", "") {
		starts = append(starts, r.Start)
	}
	return starts
}

func (f *fleet) restore(via rune, backup []byte) error {
	return f.hosts[via].Restore(f.ctx, bytes.NewReader(backup))
}

var (
	longLine = strings.Repeat("long ", 60_000)
	longWord = strings.Repeat("a", 200_000)
	allWords = []string{"apple", "grape", "melon", "plum", longWord}
)

type hookedWriter struct {
	io.Writer
	before func()
}

func (w *hookedWriter) Write(p []byte) (int, error) {
	if before := w.before; before != nil {
		w.before = nil
		before()
	}
	return w.Writer.Write(p)
}

// takeBackup writes, splits a shard and deletes a room while the backup is being copied. None of that is in it.
func takeBackup(t *testing.T) []byte {
	var backup bytes.Buffer
	var deleting sync.WaitGroup
	withApplication(t, func(f *fleet) {
		f.also(func(cfg *cluster.Config) { cfg.Host.AppVersion = 2 }).start("abcd")
		f.word('a', 1, allWords...)
		for i := range 4 {
			f.say('b', fmt.Sprint("room", i), "hi")
		}
		f.say('c', "room3", longLine)
		f.ok(f.hosts['a'].Host().Create(f.ctx, host.Spec{ID: cluster.DirectoryID + 1, Kind: "room"}))
		f.ok(f.hosts['a'].Names("room").Adopt(f.ctx, "adopted", cluster.DirectoryID+1))
		f.say('a', "adopted", "own")
		split := func(key string) {
			_, err := f.hosts['a'].Keys("words").Split(f.ctx, key)
			f.ok(err)
		}
		split("g")
		split("p")
		f.ok(f.hosts['d'].Backup(f.ctx, &hookedWriter{&backup, func() {
			split("x")
			f.word('b', 2, "plum")
			f.say('c', "room0", "late")
			deleting.Go(func() { f.ok(f.hosts['b'].Names("room").Delete(f.ctx, "room2")) })
			time.Sleep(time.Second)
		}}))
		deleting.Wait()
		f.is(f.restore('a', backup.Bytes()), cluster.ErrNotEmpty)
		f.word('a', 2, "apple")
	})
	if s, err := archive.Check(bytes.NewReader(backup.Bytes())); err != nil || len(s.Dropped) != 0 || s.Shards() != 9 {
		t.Fatalf("the backup holds %+v: %v", s, err)
	}
	return backup.Bytes()
}

func withTarget(t *testing.T, test func(f *fleet)) {
	withApplication(t, func(f *fleet) {
		test(f.also(func(cfg *cluster.Config) { cfg.Host.AppVersion = 2 }).start("abc"))
	})
}

func (f *fleet) expectRestored(via rune) {
	f.Helper()
	f.word(via, 2, allWords...)
	if got := f.starts(via); !slices.Equal(got, []string{"", "g", "m", "p"}) {
		f.Fatalf("the ranges start at %q", got)
	}
	f.hear(via, "room0", "room0 hi")
	f.hear(via, "room3", "room3 hi "+longLine)
	f.hear(via, "adopted", "own")
	if got := f.list(via); got != "adopted room0 room1 room2 room3" {
		f.Fatalf("the rooms are %q", got)
	}
}

// A failingReader runs a fault when its second pass reaches an offset. It then fails,
// unless it is to go on.
type failingReader struct {
	*bytes.Reader
	passes int
	at     int64
	fault  func()
	goOn   bool
}

func (r *failingReader) Seek(offset int64, whence int) (int64, error) {
	r.passes++
	return r.Reader.Seek(offset, whence)
}

func (r *failingReader) Read(p []byte) (int, error) {
	if r.passes == 2 && r.Size()-int64(r.Len()) >= r.at {
		if r.fault(); !r.goOn {
			return 0, context.Canceled
		}
		r.passes++
	}
	return r.Reader.Read(p[:min(len(p), 64)])
}

func TestBackupAndRestore(t *testing.T) {
	backup := takeBackup(t)

	t.Run("whole", func(t *testing.T) {
		withTarget(t, func(f *fleet) {
			f.create('a', "lobby", "room0") // never written to, so they count as empty
			f.stop("c")
			f.ok(f.restore('b', backup))
			f.open("c")
			f.until("c has the new map", func() bool { return len(f.starts('c')) == 4 })
			f.expectRestored('c')
			f.is(f.restore('a', backup), cluster.ErrNotEmpty)

			// The restored shards are ordinary ones.
			_, err := f.hosts['a'].Keys("words").Split(f.ctx, "b")
			f.ok(err)
			f.word('b', 3, allWords...)
			f.say('a', "new", "room")
			time.Sleep(5 * time.Second)
			if replicas, err := f.hosts['c'].Host().Replicas(f.ctx); err != nil || len(replicas) != 5+6+1 {
				f.Fatalf("host c has %d replicas: %v", len(replicas), err)
			}
		})
	})

	t.Run("refused", func(t *testing.T) {
		withTarget(t, func(f *fleet) {
			flipped := slices.Clone(backup)
			flipped[len(flipped)-100] ^= 1
			for _, damaged := range [][]byte{nil, backup[:len(backup)-1], backup[:len(backup)/2], flipped} {
				f.is(f.restore('a', damaged), cluster.ErrBadBackup)
			}
			f.say('a', "mine", "hello")
			f.is(f.restore('a', backup), cluster.ErrNotEmpty)
			f.hear('b', "mine", "mine hello")
			f.ok(f.hosts['a'].Names("room").Delete(f.ctx, "mine"))
			f.word('a', 1, "zebra")
			f.is(f.restore('a', backup), cluster.ErrNotEmpty)
			f.word('a', 2, "zebra")
		})
		withApplication(t, func(f *fleet) { f.is(f.start("abc").restore('a', backup), shard.ErrNeedsUpgrade) })
		withRooms(t, func(f *fleet) {
			if err := f.start("abc").restore('a', backup); err == nil || !strings.Contains(err.Error(), `key space "words"`) {
				f.Fatal(err)
			}
		})
		withRooms(t, func(f *fleet) {
			f.also(func(cfg *cluster.Config) { cfg.Host.MaxLevel = 1 }).start("abc")
			f.is(f.restore('a', backup), shard.ErrNeedsUpgrade)
			f.is(f.hosts['a'].Backup(f.ctx, io.Discard), shard.ErrNeedsUpgrade)
		})
	})

	t.Run("overtaken by another", func(t *testing.T) {
		withTarget(t, func(f *fleet) {
			slow := &failingReader{Reader: bytes.NewReader(backup), at: int64(bytes.Index(backup, []byte("room1"))), goOn: true, fault: func() {
				f.ok(f.restore('b', backup))
				f.ok(f.rooms('b').Delete(f.ctx, "room0", "room1"))
			}}
			err := f.hosts['a'].Restore(f.ctx, slow)
			if got := f.list('a'); err != nil || got != "adopted room2 room3" {
				f.Fatalf("the slower restore gave %v, and left the rooms %q", err, got)
			}
		})
	})

	t.Run("not finished by another backup", func(t *testing.T) {
		withTarget(t, func(f *fleet) {
			var other bytes.Buffer
			f.ok(f.hosts['a'].Backup(f.ctx, &other))
			f.is(f.hosts['a'].Restore(f.ctx, &failingReader{Reader: bytes.NewReader(backup), at: 200, fault: func() {}}), shard.ErrOutcomeUnknown)
			f.is(f.restore('b', other.Bytes()), cluster.ErrNotEmpty)
			f.ok(f.restore('b', backup))
			f.expectRestored('c')
		})
	})

	// The host dies before the key space, within it, within a large room, and at the end.
	for _, at := range []int{200, bytes.Index(backup, []byte("melon")), len(backup) - 100_000, len(backup) - 70} {
		t.Run(fmt.Sprint("interrupted at ", at), func(t *testing.T) {
			withTarget(t, func(f *fleet) {
				r := &failingReader{Reader: bytes.NewReader(backup), at: int64(at), fault: func() { f.stop("a") }}
				f.is(f.hosts['a'].Restore(f.ctx, r), shard.ErrOutcomeUnknown)
				_, err := f.rooms('b').Write(f.ctx, "adopted", "too soon")
				f.is(err, cluster.ErrRestoring)
				_, err = f.rooms('b').Read(f.ctx, "adopted", struct{}{})
				f.is(err, cluster.ErrRestoring)
				if len(f.starts('b')) == 2 {
					_, err = f.hosts['b'].Keys("words").Read(f.ctx, "apple", nil)
					f.is(err, cluster.ErrRestoring)
				}
				f.is(f.rooms('b').Delete(f.ctx, "room0"), cluster.ErrRestoring)
				_, err = f.rooms('b').List(f.ctx)
				f.is(err, cluster.ErrRestoring)
				f.is(f.hosts['c'].Backup(f.ctx, io.Discard), cluster.ErrRestoring)
				f.ok(f.restore('b', backup))
				f.expectRestored('c')
			})
		})
	}
}

func TestABackupFailsWithoutAQuorum(t *testing.T) {
	withRooms(t, func(f *fleet) {
		f.startManual("de")
		id := f.create('a', "far")[0]
		f.ok(f.hosts['a'].Host().Shard(id).Change(f.ctx, f.voters("ade")))
		f.stop("de")
		var partial bytes.Buffer
		f.is(f.hosts['a'].Backup(f.ctx, &partial), shard.ErrNoQuorum)
		f.is(f.restore('a', partial.Bytes()), cluster.ErrBadBackup)
	})
}

func TestABackupHasANameThatItsHostHadMissed(t *testing.T) {
	withRooms(t, func(f *fleet) {
		f.startManual("d").stop("d")
		f.say('a', "late", "hello")
		f.open("d")
		var backup bytes.Buffer
		f.ok(f.hosts['d'].Backup(f.ctx, &backup))
		if s, err := archive.Check(&backup); err != nil || s.Shards() != 1 {
			f.Fatalf("the backup holds %+v: %v", s, err)
		}
	})
}

func TestABackupBeginsAgainIfItLosesAHost(t *testing.T) {
	var backup bytes.Buffer
	withApplication(t, func(f *fleet) {
		f.startManual("d")
		f.word('a', 1, allWords...)
		status, err := f.hosts['d'].Host().Shard(f.hosts['d'].Keys("words").Map().Find("plum").Shard).Status(f.ctx)
		f.ok(err)
		f.ok(f.hosts['d'].Backup(f.ctx, &hookedWriter{&backup, func() {
			for _, name := range "abc" {
				if f.hosts[name].Host().ID() == status.Leader {
					f.stop(string(name))
				}
			}
			f.word('d', 2, allWords...)
		}}))
	})
	withTarget(t, func(f *fleet) {
		f.ok(f.restore('a', backup.Bytes()))
		f.word('b', 3, allWords...)
	})
}
