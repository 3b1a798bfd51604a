package cluster

import (
	"errors"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/shard"
)

// These tests let a split overlap with moves and repairs.

// halfSplit splits shard 1 as a host does that dies before it tells the directory.
func (w wordHosts) halfSplit() {
	w.t.Helper()
	params, err := proto.Marshal(&directorypb.Params{Start: []byte("dog"), Generation: 2})
	w.ok(err)
	w.ok(w.hosts[0].splitter.stepSplit(w.ctx, &directorypb.SplitStep{Kind: words.Name(), Start: []byte("dog")}))
	w.ok(w.hosts[0].host.Shard(1).Split(w.ctx, 2, params))
}

// awaitVoters finishes the split, and waits until parent and child rest where the
// directory says, with so many voters.
func (w wordHosts) awaitVoters(want ...int) {
	w.t.Helper()
	c := w.hosts[0]
	_, err := c.Keys(words.Name()).Split(w.ctx, "dog")
	w.ok(err)
	for got := []int(nil); !slices.Equal(got, want); time.Sleep(20 * time.Millisecond) {
		w.ok(c.directory.Sync(w.ctx))
		l, err := c.surveyor.Layout(w.ctx, nil)
		w.ok(err)
		got = nil
		for _, g := range l.Groups[:2] {
			if g.Stable() && !g.Wanted.Moving && g.Wanted.Rebuild == 0 && sets.Equal(g.WantedVoters(), g.Status.Membership.Voters) {
				got = append(got, len(g.WantedVoters()))
			}
		}
	}
}

func TestAChildThatMissedItsParentsMoveIsFoundAndGuarded(t *testing.T) {
	t.Parallel()
	w := openWords(t)
	c, left := w.hosts[0], w.hosts[2].host.ID()
	w.countAll(0, 1)
	w.halfSplit()
	all, err := c.AllShards(w.ctx)
	if len(all) != 2 || all[1].Range.Shard != 2 || len(all[1].Status.Membership.Voters) != 3 {
		t.Errorf("the child must be listed once, after its parent: %+v, %v", all, err)
	}
	w.ok(c.Move(w.ctx, shard.Change{Voters: sets.Without(c.host.Founders(), left)}, 1, DirectoryID))
	if err := c.Expel(w.ctx, left); !errors.Is(err, shard.ErrInvalidChange) {
		t.Fatalf("removing a host that holds only the child: %v", err)
	}
	w.awaitVoters(2, 3)
	w.countAll(1, 2)
}

func TestAChildIsRepairedWithItsParent(t *testing.T) {
	t.Parallel()
	w := openWords(t)
	c := w.hosts[0]
	w.countAll(0, 1)
	w.halfSplit()
	born, err := c.host.Shard(2).Status(w.ctx)
	w.ok(err)
	_, err = c.directory.Amend(w.ctx, []shard.ID{1}, func(p *directorypb.Placement) error {
		p.Rebuild = uint64(w.hosts[2].host.ID())
		return nil
	})
	w.ok(err)
	w.awaitVoters(3, 3)
	if status, err := c.host.Shard(2).Status(w.ctx); err != nil || status.Membership.Index <= born.Membership.Index {
		t.Errorf("the child's members never changed: %+v, %v", status, err)
	}
	w.countAll(2, 2)
}
