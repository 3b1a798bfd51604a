package cluster_test

import (
	"errors"
	"testing"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/shard"
)

// A bulletin emits each command under the key "k".
type bulletin struct{ Events feed.History }

func (b *bulletin) Apply(line string, at shard.Stamp) (struct{}, error) {
	b.Events.Emit(at, "k", []byte(line))
	return struct{}{}, nil
}
func (b *bulletin) Query(struct{}) (struct{}, error) { return struct{}{}, nil }
func (b *bulletin) Feed() shard.Feed                 { return &b.Events }

func TestCursorOfAnotherNameIsRefused(t *testing.T) {
	withRooms(t, func(f *fleet) {
		kind := shard.InMemory("bulletin", &bulletin{})
		f.also(func(cfg *cluster.Config) { cfg.Named["bulletin"] = kind.Open }).start("abc")
		names := cluster.BindNames(kind, f.hosts['a'])
		_, err := names.Write(f.ctx, "other", "x")
		f.ok(err)
		for _, o := range []feed.Options{{}, {Keys: feed.Key("k")}} {
			w, err := names.Watch(f.ctx, "one", o)
			f.ok(err)
			o.After = w.Cursor()
			w.Close()
			w, err = names.Watch(f.ctx, "one", o)
			f.ok(err)
			w.Close()
			if _, err := names.Watch(f.ctx, "other", o); !errors.Is(err, feed.ErrBadCursor) {
				t.Errorf("a watch of %q gives %v", o.Keys, err)
			}
		}
	})
}
