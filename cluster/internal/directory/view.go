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

// A View is one version of the directory, without its names, as a host uses it. It
// never changes.
type View struct {
	State *directorypb.Directory
	Maps  map[string]*router.Map

	placements map[shard.ID]*directorypb.Placement
	load       map[shard.HostID]int
}

func newView(d *directorypb.Directory) (*View, error) {
	v := &View{d, map[string]*router.Map{}, map[shard.ID]*directorypb.Placement{ID: d.Placement}, map[shard.HostID]int{}}
	for s := range Shards(d) {
		v.placements[shard.ID(s.Id)] = s.Placement
		for _, voter := range s.Placement.GetVoters() {
			v.load[shard.HostID(voter)]++
		}
	}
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

// A Listing is a view with the records of one moment.
type Listing struct {
	*View
	// Records are in the order of their IDs.
	Records []*directorypb.Record
}

// Placements yields where each shard that is in use is wanted, and last the directory.
func (l Listing) Placements() iter.Seq2[shard.ID, *directorypb.Placement] {
	return func(yield func(shard.ID, *directorypb.Placement) bool) {
		for s := range Shards(l.State) {
			if !yield(shard.ID(s.Id), s.Placement) {
				return
			}
		}
		for _, r := range l.Records {
			if r.State == Ready && !yield(shard.ID(r.Id), r.Placement) {
				return
			}
		}
		yield(ID, l.State.Placement)
	}
}

// Amended returns an assignment that holds only if the placement is as it was seen.
func Amended(id shard.ID, seen *directorypb.Placement, change func(*directorypb.Placement)) *directorypb.Assignment {
	p := proto.CloneOf(seen)
	change(p)
	return &directorypb.Assignment{Shard: uint64(id), Placement: p, IfVersion: seen.GetVersion()}
}

// ShardIDs returns the ids of the shards that are in use, but for the directory, in rising order.
func (l Listing) ShardIDs() []shard.ID {
	var ids []shard.ID
	for id := range l.Placements() {
		if id != ID {
			ids = append(ids, id)
		}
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

// RangeParams returns the parameters of a space's shard.
func RangeParams(r router.Range) []byte {
	// A message of bytes and numbers alone always encodes.
	params, _ := proto.Marshal(&directorypb.Params{Start: []byte(r.Start), End: []byte(r.End), Generation: r.Generation})
	return params
}
