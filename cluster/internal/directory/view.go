package directory

import (
	"fmt"
	"iter"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A View is one version of the directory, as a host uses it. It never changes.
type View struct {
	State *directorypb.Directory
	Maps  map[string]*router.Map
}

func newView(d *directorypb.Directory) (*View, error) {
	v := &View{d, map[string]*router.Map{}}
	for _, space := range d.Spaces {
		m, err := router.NewMap(d.Version, Ranges(space))
		if err != nil {
			return nil, fmt.Errorf("key space %q: %w", space.Kind, err)
		}
		v.Maps[space.Kind] = m
	}
	return v, nil
}

// Ranges returns the keys and the wanted voters of a space's shards.
func Ranges(space *directorypb.Space) []router.Range {
	ranges := make([]router.Range, len(space.Shards))
	for i, s := range space.Shards {
		ranges[i] = router.Range{
			Start: string(s.Start), Shard: shard.ID(s.Id), Generation: s.Generation, Hosts: HostIDs(s.Placement.GetVoters()),
		}
		if i > 0 {
			ranges[i-1].End = ranges[i].Start
		}
	}
	return ranges
}

// Placements yields where each shard is wanted, and last the directory.
func (v *View) Placements() iter.Seq2[shard.ID, *directorypb.Placement] {
	return func(yield func(shard.ID, *directorypb.Placement) bool) {
		for s := range Shards(v.State) {
			if !yield(shard.ID(s.Id), s.Placement) {
				return
			}
		}
		yield(ID, v.State.Placement)
	}
}

// Placement returns where a shard is wanted, or nil.
func (v *View) Placement(id shard.ID) *directorypb.Placement {
	for each, p := range v.Placements() {
		if each == id {
			return p
		}
	}
	return nil
}

// Amended returns an assignment that holds only if the placement is as it was seen.
func Amended(id shard.ID, seen *directorypb.Placement, change func(*directorypb.Placement)) *directorypb.Assignment {
	p := proto.CloneOf(seen)
	change(p)
	return &directorypb.Assignment{Shard: uint64(id), Placement: p, IfVersion: seen.GetVersion()}
}

// ShardIDs returns the ids of the spaces' shards in rising order.
func (v *View) ShardIDs() []shard.ID {
	var ids []shard.ID
	for s := range Shards(v.State) {
		ids = append(ids, shard.ID(s.Id))
	}
	slices.Sort(ids)
	return ids
}

// Shards yields the shards of every space.
func Shards(d *directorypb.Directory) iter.Seq[*directorypb.Shard] {
	return func(yield func(*directorypb.Shard) bool) {
		for _, space := range d.Spaces {
			for _, s := range space.Shards {
				if !yield(s) {
					return
				}
			}
		}
	}
}

// HostIDs converts hosts from their stored form.
func HostIDs(numbers []uint64) []shard.HostID { return sets.Convert[shard.HostID](numbers) }

// HostNumbers converts hosts to their stored form.
func HostNumbers(ids []shard.HostID) []uint64 { return sets.Convert[uint64](ids) }
