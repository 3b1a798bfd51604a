package cluster

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

// Words counts words, and opts in to splits as docs/embedding.md shows.
type Words struct {
	Keys   router.Range
	Counts map[string]int
}

func (w *Words) Init(info shard.Info) { w.Keys, _ = RangeOf(info) }

func (w *Words) Apply(word string, _ shard.Stamp) (int, error) {
	if w.Keys.End != "" && word >= w.Keys.End {
		return 0, router.ErrWrongRange
	}
	w.Counts[word]++
	return w.Counts[word], nil
}

// Query returns the middle word, if there are more than so many.
func (w *Words) Query(limit int) (string, error) {
	if len(w.Counts) <= limit {
		return "", nil
	}
	return slices.Sorted(maps.Keys(w.Counts))[len(w.Counts)/2], nil
}

func (w *Words) Split(child shard.Info) (*Words, error) {
	keys, err := RangeOf(child)
	if err != nil || keys.Generation <= w.Keys.Generation {
		return nil, err
	}
	part := &Words{Keys: keys, Counts: map[string]int{}}
	for word, n := range w.Counts {
		if word >= keys.Start {
			part.Counts[word] = n
			delete(w.Counts, word)
		}
	}
	w.Keys.End, w.Keys.Generation = keys.Start, keys.Generation
	return part, nil
}

var (
	words      = shard.InMemory("words", &Words{Counts: map[string]int{}})
	wordsSpace = Space{Kind: words.Name(), Machine: words.Open, Oversized: func(ctx context.Context, s host.Shard, _ router.Range) (string, error) {
		return host.Bind(words, s).ReadStale(ctx, 4)
	}}
)

type wordHosts struct {
	t     *testing.T
	ctx   context.Context
	hosts []*Cluster
}

func openWords(t *testing.T) wordHosts {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	w, network := wordHosts{t: t, ctx: ctx}, memory.NewNetwork()
	founders := map[string]string{"a": "a", "b": "b", "c": "c"}
	for name := range founders {
		peers, err := network.Listen(name)
		w.ok(err)
		c, err := Open(Config{Spaces: []Space{wordsSpace}, Host: host.Config{
			Name: name, Dir: t.TempDir(), Transport: peers, Founders: founders,
			ElectionTimeout: 300 * time.Millisecond, Logger: slog.New(slog.DiscardHandler),
		}})
		w.ok(err)
		t.Cleanup(func() { _ = c.Close() })
		w.hosts = append(w.hosts, c)
	}
	for _, c := range w.hosts {
		w.ok(c.Ready(ctx))
	}
	return w
}

func (w wordHosts) ok(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

// countAll writes six words through a host, and wants each to reach a count.
func (w wordHosts) countAll(via, want int) {
	w.t.Helper()
	for _, word := range []string{"ant", "bee", "cat", "dog", "eel", "fox"} {
		w.ok(w.hosts[via].Keys(words.Name()).Do(w.ctx, word, func(ctx context.Context, s host.Shard, _ router.Target) error {
			n, err := host.Bind(words, s).Write(ctx, word)
			if err == nil && n != want {
				err = fmt.Errorf("%s counts %d, want %d", word, n, want)
			}
			return err
		}))
	}
}

func (w wordHosts) starts(via int) (starts []string) {
	d, err := w.hosts[via].directory.Read(w.ctx)
	w.ok(err)
	w.ok(w.hosts[via].directory.Install(d))
	for _, r := range w.hosts[via].Keys(words.Name()).Map().Ranges("", "") {
		starts = append(starts, r.Start)
	}
	return starts
}

func TestAMachineThatOptsInIsSplitBySizeAndByKey(t *testing.T) {
	t.Parallel()
	w := openWords(t)
	w.countAll(0, 1)
	for len(w.starts(0)) == 1 {
		for _, c := range w.hosts {
			w.ok(c.splitter.splitOversized(w.ctx, wordsSpace))
		}
	}
	w.countAll(1, 2)
	for range 2 {
		if id, err := w.hosts[2].Keys(words.Name()).Split(w.ctx, "b"); err != nil || id != 3 {
			t.Fatalf("got shard %d, %v", id, err)
		}
	}
	w.countAll(0, 3)
	if got := w.starts(0); !slices.Equal(got, []string{"", "b", "dog"}) {
		t.Fatalf("the shards start at %q", got)
	}
}

func TestAnyHostFinishesASplitThatAnotherLeft(t *testing.T) {
	t.Parallel()
	for _, shardHeard := range []bool{false, true} {
		w := openWords(t)
		first := w.hosts[0]
		w.countAll(0, 1)
		w.ok(first.splitter.stepSplit(w.ctx, &directorypb.SplitStep{Kind: words.Name(), Start: []byte("dog")}))
		if shardHeard {
			params, err := proto.Marshal(&directorypb.Params{Start: []byte("dog"), Generation: 2})
			w.ok(errors.Join(err, first.host.Shard(1).Split(w.ctx, 2, params)))
		}
		w.ok(first.Close())
		for len(w.starts(1)) == 1 {
			w.hosts[1].splitter.resumeSplits(w.ctx)
		}
		w.countAll(2, 2)
	}
}

// The shard has split, and no map says so until the hosts finish the split by themselves.
func TestWritesAndReadsByKeyFollowASplit(t *testing.T) {
	t.Parallel()
	w := openWords(t)
	w.countAll(0, 1)
	first := w.hosts[0]
	w.ok(first.splitter.stepSplit(w.ctx, &directorypb.SplitStep{Kind: words.Name(), Start: []byte("dog")}))
	params, err := proto.Marshal(&directorypb.Params{Start: []byte("dog"), Generation: 2})
	w.ok(errors.Join(err, first.host.Shard(1).Split(w.ctx, 2, params)))

	var callers sync.WaitGroup
	callers.Go(func() {
		if n, err := BindKeys(words, w.hosts[1]).Write(w.ctx, "eel", "eel"); n != 2 || err != nil {
			t.Errorf("a typed write gave %d, %v", n, err)
		}
	})
	callers.Go(func() {
		command, err := words.EncodeCommand("fox")
		result, failure := w.hosts[2].Keys(words.Name()).Write(w.ctx, "fox", command)
		if n, refusal := words.DecodeResult(result); n != 2 || errors.Join(err, failure, refusal) != nil {
			t.Errorf("a write of bytes gave %d, %v", n, errors.Join(err, failure, refusal))
		}
	})
	for len(w.starts(0)) == 1 {
		first.splitter.resumeSplits(w.ctx)
	}
	callers.Wait()
	middles, err := BindKeys(words, first).ReadAll(w.ctx, "", "", func(_, _ string) int { return 0 })
	if !slices.Equal(middles, []string{"bee", "eel"}) || err != nil {
		t.Errorf("the shards' middle words are %q, %v", middles, err)
	}
}
