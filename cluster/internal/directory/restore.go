package directory

import (
	"bytes"
	"slices"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
)

// Restoring reports whether a restore has begun and not finished.
func Restoring(d *directorypb.Directory) bool { return d.Restore != nil && !d.Restore.Finished }

// Replacing reports whether a restore is yet to bring a key space. Any shards that the
// space has until then are empty or removed.
func Replacing(d *directorypb.Directory, kind string) bool {
	return slices.Contains(d.Restore.GetSpaces(), kind)
}

// HasSpace reports whether a key space exists, and is to stay.
func HasSpace(d *directorypb.Directory, kind string) bool {
	return SpaceOf(d, kind) != nil && !Replacing(d, kind)
}

// InTheWay returns the shards that a restore of some key spaces would do away with. A child
// that is being split off is among them.
func InTheWay(d *directorypb.Directory, records []*directorypb.Record, spaces []string) (ids []uint64) {
	for _, kind := range spaces {
		for _, s := range SpaceOf(d, kind).GetShards() {
			if ids = append(ids, s.Id); s.Split != nil {
				ids = append(ids, s.Split.Child)
			}
		}
	}
	for _, r := range records {
		if r.State == Ready {
			ids = append(ids, r.Id)
		}
	}
	return ids
}

func (d *machine) restore(step *directorypb.RestoreStep) {
	switch now := d.state.Restore; {
	case now == nil && !step.Restore.GetFinished():
		records, empty := d.names.whole().List, slices.Sorted(slices.Values(step.Empty))
		for _, id := range InTheWay(d.state, records, step.Restore.GetSpaces()) {
			if _, found := slices.BinarySearch(empty, id); !found {
				return
			}
		}
		for _, r := range records {
			switch r.State {
			case Ready:
				d.setState(r, Deleting)
			case Creating:
				d.setState(r, Abandoned)
			default:
			}
		}
		d.state.Restore = step.Restore
	case Restoring(d.state) && step.Restore.GetFinished() && bytes.Equal(now.Digest, step.Restore.Digest):
		now.Finished = true
	default:
		return
	}
	d.state.Version++
}

// putSpace adds a key space, in place of any that a restore was to replace.
func (d *machine) putSpace(space *directorypb.Space) {
	if r := d.state.Restore; Replacing(d.state, space.Kind) {
		r.Spaces, r.Version = slices.DeleteFunc(r.Spaces, func(kind string) bool { return kind == space.Kind }), d.state.Version
	}
	if old := SpaceOf(d.state, space.Kind); old != nil {
		old.Shards = space.Shards
	} else {
		d.state.Spaces = append(d.state.Spaces, space)
	}
}
