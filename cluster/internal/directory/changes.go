package directory

import (
	"bytes"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
)

// answer serves a query for the directory's replicas and for the hosts' copies alike.
func answer(d *directorypb.Directory, names func(*directorypb.NamesQuery) *directorypb.Names, query []byte) ([]byte, error) {
	var q directorypb.Query
	if err := proto.Unmarshal(query, &q); err != nil {
		return nil, err
	}
	page := names(q.Names)
	switch {
	case d.Version <= q.NewerThan || page.GetMore():
		return proto.Marshal(&directorypb.Directory{Names: page})
	case q.Names == nil:
		return proto.Marshal(d)
	}
	reply := changedSince(d, q.NewerThan)
	reply.Names = page
	return proto.Marshal(reply)
}

// changedSince leaves out the shards that are as they were at a version, or differ only
// in that their split was refused. A split that was done gave the parent a new neighbour,
// whose placement is newer too.
func changedSince(d *directorypb.Directory, version uint64) *directorypb.Directory {
	if version < d.Restore.GetVersion() {
		version = 0 // A space's shards were all replaced.
	}
	part := &directorypb.Directory{
		Version: d.Version, Open: d.Open, Replicas: d.Replicas, NextShard: d.NextShard, Placement: d.Placement, Policy: d.Policy, Partial: version > 0,
		Restore: d.Restore,
	}
	for _, space := range d.Spaces {
		changed := &directorypb.Space{Kind: space.Kind}
		newer := func(i int) bool { return i < len(space.Shards) && space.Shards[i].Placement.GetVersion() > version }
		for i, s := range space.Shards {
			if version == 0 || s.Split != nil || newer(i) || newer(i+1) {
				changed.Shards = append(changed.Shards, s)
			}
		}
		part.Spaces = append(part.Spaces, changed)
	}
	return part
}

// completed fills in what changedSince left out of d, from the version that was known.
func completed(d, known *directorypb.Directory) *directorypb.Directory {
	if !d.Partial || known == nil {
		return d
	}
	d.Partial = false
	for _, space := range d.Spaces {
		changed := space.Shards
		space.Shards = nil
		for _, s := range SpaceOf(known, space.Kind).GetShards() {
			for len(changed) > 0 && bytes.Compare(changed[0].Start, s.Start) < 0 {
				space.Shards, changed = append(space.Shards, changed[0]), changed[1:]
			}
			if len(changed) > 0 && changed[0].Id == s.Id {
				s, changed = changed[0], changed[1:]
			} else if s.Split != nil {
				s = proto.CloneOf(s)
				s.Split = nil
			}
			space.Shards = append(space.Shards, s)
		}
		space.Shards = append(space.Shards, changed...)
	}
	return d
}
